; A NumPy memory handler (NEP 49) whose blocks are aligned to 64 bytes and kept for reuse, since fresh memory costs a
; page fault for every 4 KB. NumPy frees a block when the last reference to its array goes, and holds the GIL
; whenever it calls these functions on our arrays, so they need no lock.

; Stands 64 bytes before each block: the next spare block of its class; what malloc gave; its capacity; its class.
%Header = type { ptr, ptr, i64, i64 }

@handler = global { [5 x i8], [122 x i8], i8, ptr, ptr, ptr, ptr, ptr } {
  [5 x i8] c"cinn\00", [122 x i8] zeroinitializer, i8 1,
  ptr null, ptr @block_new, ptr @block_zeroed, ptr @block_resize, ptr @block_free
}
@handler_name = constant [12 x i8] c"mem_handler\00"

@spare = internal global [520 x ptr] zeroinitializer
@spare_bytes = global i64 0
@spare_limit = global i64 0
@huge_page_advice = global i32 0  ; for madvise, or 0 on a system that has none
@blocks_made = internal global i64 0

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare ptr @memset(ptr, i32, i64)
declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.ctlz.i64(i64, i1)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.umin.i64(i64, i64)

; Sizes are rounded up to one of eight classes per doubling.
define internal ptr @block_new(ptr %context, i64 %size) nounwind {
entry:
  %at_least = call i64 @llvm.umax.i64(i64 %size, i64 64)
  %last_byte = sub i64 %at_least, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %last_byte, i1 true)
  %shift = sub i64 60, %zeros
  %leading = lshr i64 %last_byte, %shift
  %steps = add i64 %leading, 1
  %capacity = shl i64 %steps, %shift
  %doublings = shl i64 %shift, 3
  %class = add i64 %doublings, %leading
  %list = getelementptr ptr, ptr @spare, i64 %class
  %header = load ptr, ptr %list
  %none = icmp eq ptr %header, null
  br i1 %none, label %make, label %reuse
reuse:
  %rest = load ptr, ptr %header
  store ptr %rest, ptr %list
  %held = load i64, ptr @spare_bytes
  %still_held = sub i64 %held, %capacity
  store i64 %still_held, ptr @spare_bytes
  %block = getelementptr i8, ptr %header, i64 64
  ret ptr %block
make:
  %made = call ptr @block_make(i64 %capacity, i64 %class)
  %failed = icmp eq ptr %made, null
  br i1 %failed, label %retry, label %done
retry:
  call void @release_spare_blocks()
  %second = call ptr @block_make(i64 %capacity, i64 %class)
  ret ptr %second
done:
  ret ptr %made
}

define internal ptr @block_make(i64 %capacity, i64 %class) nounwind {
entry:
  ; Large blocks from malloc all start at the same place in a page. Streams through them would compete for the same
  ; cache sets, and loads would wait for unrelated stores, so each starts somewhere else.
  %number = load i64, ptr @blocks_made
  %next_number = add i64 %number, 1
  store i64 %next_number, ptr @blocks_made
  %scattered = mul i64 %number, 832
  %within = and i64 %scattered, 2047
  %past_inputs = add i64 %within, 1024
  %large = icmp uge i64 %capacity, 65536
  %stagger = select i1 %large, i64 %past_inputs, i64 0
  %lead = add i64 %stagger, 128
  %total = add i64 %capacity, %lead
  %memory = call ptr @malloc(i64 %total)
  %failed = icmp eq ptr %memory, null
  br i1 %failed, label %fail, label %place
place:
  %start = ptrtoint ptr %memory to i64
  %unaligned = add i64 %start, %lead
  %aligned = and i64 %unaligned, -64
  %block = inttoptr i64 %aligned to ptr
  %header.at = getelementptr i8, ptr %block, i64 -64
  %with_memory = insertvalue %Header zeroinitializer, ptr %memory, 1
  %with_capacity = insertvalue %Header %with_memory, i64 %capacity, 2
  %header = insertvalue %Header %with_capacity, i64 %class, 3
  store %Header %header, ptr %header.at
  %advice = load i32, ptr @huge_page_advice
  %possible = icmp ne i32 %advice, 0
  %huge = icmp uge i64 %capacity, 4194304
  %worthwhile = and i1 %possible, %huge
  br i1 %worthwhile, label %advise, label %done
advise:
  %page_start = and i64 %aligned, -4096
  %page = inttoptr i64 %page_start to ptr
  call i32 @madvise(ptr %page, i64 %capacity, i32 %advice)
  br label %done
done:
  ret ptr %block
fail:
  ret ptr null
}

; When the spare blocks would pass their limit they all go, so that sizes no longer in use do not stay for ever.
define internal void @block_free(ptr %context, ptr %block, i64 %size) nounwind {
entry:
  %nothing = icmp eq ptr %block, null
  br i1 %nothing, label %done, label %weigh
weigh:
  %header.at = getelementptr i8, ptr %block, i64 -64
  %header = load %Header, ptr %header.at
  %capacity = extractvalue %Header %header, 2
  %limit = load i64, ptr @spare_limit
  %too_large = icmp ugt i64 %capacity, %limit
  br i1 %too_large, label %give_back, label %find_room
give_back:
  %memory = extractvalue %Header %header, 1
  call void @free(ptr %memory)
  br label %done
find_room:
  %held = load i64, ptr @spare_bytes
  %wanted = add i64 %held, %capacity
  %full = icmp ugt i64 %wanted, %limit
  br i1 %full, label %make_room, label %keep
make_room:
  call void @release_spare_blocks()
  br label %keep
keep:
  %now_held = phi i64 [%wanted, %find_room], [%capacity, %make_room]
  store i64 %now_held, ptr @spare_bytes
  %class = extractvalue %Header %header, 3
  %list = getelementptr ptr, ptr @spare, i64 %class
  %rest = load ptr, ptr %list
  store ptr %rest, ptr %header.at
  store ptr %header.at, ptr %list
  br label %done
done:
  ret void
}

define void @release_spare_blocks() nounwind {
entry:
  store i64 0, ptr @spare_bytes
  br label %look
look:
  %class = phi i64 [0, %entry], [%class, %release], [%next_class, %move_on]
  %list = getelementptr ptr, ptr @spare, i64 %class
  %header.at = load ptr, ptr %list
  %none = icmp eq ptr %header.at, null
  br i1 %none, label %move_on, label %release
release:
  %header = load %Header, ptr %header.at
  %rest = extractvalue %Header %header, 0
  %memory = extractvalue %Header %header, 1
  store ptr %rest, ptr %list
  call void @free(ptr %memory)
  br label %look
move_on:
  %next_class = add i64 %class, 1
  %more = icmp ult i64 %next_class, 520
  br i1 %more, label %look, label %done
done:
  ret void
}

define internal ptr @block_zeroed(ptr %context, i64 %count, i64 %item_size) nounwind {
  %size = mul i64 %count, %item_size
  %block = call ptr @block_new(ptr null, i64 %size)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %done, label %clear
clear:
  call ptr @memset(ptr %block, i32 0, i64 %size)
  br label %done
done:
  ret ptr %block
}

define internal ptr @block_resize(ptr %context, ptr %old, i64 %size) nounwind {
  %block = call ptr @block_new(ptr null, i64 %size)
  %failed = icmp eq ptr %block, null
  %first = icmp eq ptr %old, null
  %nothing_to_move = or i1 %failed, %first
  br i1 %nothing_to_move, label %done, label %move
move:
  %header.at = getelementptr i8, ptr %old, i64 -64
  %header = load %Header, ptr %header.at
  %capacity = extractvalue %Header %header, 2
  %kept = call i64 @llvm.umin.i64(i64 %capacity, i64 %size)
  call ptr @memcpy(ptr %block, ptr %old, i64 %kept)
  call void @block_free(ptr null, ptr %old, i64 %capacity)
  br label %done
done:
  ret ptr %block
}
