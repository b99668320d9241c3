; Loops and branches. A body runs as a program of its own, on slots of its own: null, its workspace, inputs and outputs.

%Move = type { i64, i64 }  ; slot; the bytes that it advances by after each step
%Swap = type { i64, i64, i64 }  ; the slots of a carry before and after a step; its bytes
%Nested = type {
  ptr, i64,  ; 0, 1: a %Pointer for each slot from the workspace's on, and their count
  ptr,       ; 2: the address of each body's %Commands
  i64, i64,  ; 3, 4: the most steps; whether the loop also ends when its first input is false
  ptr, ptr,  ; 5, 6: the first %Move, and the end of them
  ptr, ptr,  ; 7, 8: the same for the %Swaps
  i64, i64   ; 9, 10: the cycles of a step, or 0 if Python need not be called; the callback that lets it see signals
}

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; Makes the body's frame from that of the program around it.
define internal void @enter_body(ptr %nested.at, ptr %outer.at, ptr %frame.at, ptr %slots) nounwind {
entry:
  %nested = load %Nested, ptr %nested.at
  %pointers = extractvalue %Nested %nested, 0
  %count = extractvalue %Nested %nested, 1
  %outer = load %Frame, ptr %outer.at
  %outer_slots = extractvalue %Frame %outer, 0
  %frame = insertvalue %Frame %outer, ptr %slots, 0
  store %Frame %frame, ptr %frame.at
  store ptr null, ptr %slots
  br label %bind
bind:
  %number = phi i64 [0, %entry], [%next_number, %bind]
  %pointer.at = getelementptr %Pointer, ptr %pointers, i64 %number
  %pointer = load %Pointer, ptr %pointer.at
  %slot = extractvalue %Pointer %pointer, 0
  %offset = extractvalue %Pointer %pointer, 1
  %base.at = getelementptr ptr, ptr %outer_slots, i64 %slot
  %base = load ptr, ptr %base.at
  %address = getelementptr i8, ptr %base, i64 %offset
  %next_number = add i64 %number, 1
  %address.at = getelementptr ptr, ptr %slots, i64 %next_number
  store ptr %address, ptr %address.at
  %more = icmp slt i64 %next_number, %count
  br i1 %more, label %bind, label %done
done:
  ret void
}

define internal i1 @run_branch(ptr %nested.at, ptr %outer, ptr %python) nounwind {
  %frame = alloca %Frame
  %nested = load %Nested, ptr %nested.at
  %count = extractvalue %Nested %nested, 1
  %slot_count = add i64 %count, 1
  %slots = alloca ptr, i64 %slot_count
  call void @enter_body(ptr %nested.at, ptr %outer, ptr %frame, ptr %slots)
  %first_input.at = getelementptr ptr, ptr %slots, i64 2
  %first_input = load ptr, ptr %first_input.at
  %index = load i64, ptr %first_input
  %bodies = extractvalue %Nested %nested, 2
  %body.at = getelementptr ptr, ptr %bodies, i64 %index
  %body = load ptr, ptr %body.at
  %fine = call i1 @execute(ptr %body, ptr %frame, ptr %python)
  ret i1 %fine
}

define internal i1 @run_loop(ptr %nested.at, ptr %outer, ptr %python) nounwind {
entry:
  %frame = alloca %Frame
  %nested = load %Nested, ptr %nested.at
  %count = extractvalue %Nested %nested, 1
  %bodies = extractvalue %Nested %nested, 2
  %length = extractvalue %Nested %nested, 3
  %conditional = extractvalue %Nested %nested, 4
  %moves = extractvalue %Nested %nested, 5
  %moves_end = extractvalue %Nested %nested, 6
  %swaps = extractvalue %Nested %nested, 7
  %swaps_end = extractvalue %Nested %nested, 8
  %cycles = extractvalue %Nested %nested, 9
  %slot_count = add i64 %count, 1
  %slots = alloca ptr, i64 %slot_count
  call void @enter_body(ptr %nested.at, ptr %outer, ptr %frame, ptr %slots)
  %body = load ptr, ptr %bodies
  %fixed = icmp eq i64 %conditional, 0
  %brief = icmp eq i64 %cycles, 0
  br label %head
head:
  %steps = phi i64 [0, %entry], [%next_steps, %stepped], [%next_steps, %listen]
  %within = icmp slt i64 %steps, %length
  br i1 %within, label %maybe_test, label %finish
maybe_test:
  br i1 %fixed, label %step, label %test
test:
  %flag.slot = getelementptr ptr, ptr %slots, i64 2
  %flag.at = load ptr, ptr %flag.slot
  %flag = load i8, ptr %flag.at
  %goes_on = icmp ne i8 %flag, 0
  br i1 %goes_on, label %step, label %finish
step:
  %fine = call i1 @execute(ptr %body, ptr %frame, ptr %python)
  br i1 %fine, label %next_move, label %fail
next_move:
  %move.at = phi ptr [%moves, %step], [%following_move, %move]
  %moved = icmp eq ptr %move.at, %moves_end
  br i1 %moved, label %next_swap, label %move
move:
  %one_move = load %Move, ptr %move.at
  %moving = extractvalue %Move %one_move, 0
  %stride = extractvalue %Move %one_move, 1
  %row.at = getelementptr ptr, ptr %slots, i64 %moving
  %row = load ptr, ptr %row.at
  %next_row = getelementptr i8, ptr %row, i64 %stride
  store ptr %next_row, ptr %row.at
  %following_move = getelementptr %Move, ptr %move.at, i64 1
  br label %next_move
next_swap:
  %swap.at = phi ptr [%swaps, %next_move], [%following_swap, %swap]
  %swapped = icmp eq ptr %swap.at, %swaps_end
  br i1 %swapped, label %stepped, label %swap
swap:
  %one_swap = load %Swap, ptr %swap.at
  %old_slot = extractvalue %Swap %one_swap, 0
  %new_slot = extractvalue %Swap %one_swap, 1
  %old.at = getelementptr ptr, ptr %slots, i64 %old_slot
  %new.at = getelementptr ptr, ptr %slots, i64 %new_slot
  %old = load ptr, ptr %old.at
  %new = load ptr, ptr %new.at
  store ptr %new, ptr %old.at
  store ptr %old, ptr %new.at
  %following_swap = getelementptr %Swap, ptr %swap.at, i64 1
  br label %next_swap
stepped:
  %next_steps = add i64 %steps, 1
  br i1 %brief, label %head, label %listen
listen:
  %calm = call i1 @listen_for_signals(ptr %nested.at, ptr %slots, ptr %python)
  br i1 %calm, label %head, label %fail
finish:
  %odd = trunc i64 %steps to i1
  br i1 %odd, label %bring_home, label %done
bring_home:
  call void @copy_carries(ptr %swaps, ptr %swaps_end, ptr %slots)
  br label %done
done:
  ret i1 true
fail:
  ret i1 false
}

; Counts a step's cycles, and about every 30 ms runs a line of Python, which is when a pending Ctrl-C is raised.
define internal i1 @listen_for_signals(ptr %nested.at, ptr %slots, ptr %python) nounwind {
entry:
  %cycles.at = getelementptr %Nested, ptr %nested.at, i64 0, i32 9
  %cycles = load i64, ptr %cycles.at
  %unheard.at = getelementptr %Python, ptr %python, i64 0, i32 3
  %before = load i64, ptr %unheard.at
  %unheard = add i64 %before, %cycles
  store i64 %unheard, ptr %unheard.at
  %due = icmp sgt i64 %unheard, 100000000
  br i1 %due, label %call, label %done
call:
  store i64 0, ptr %unheard.at
  %number.at = getelementptr %Nested, ptr %nested.at, i64 0, i32 10
  %number = load i64, ptr %number.at
  %fine = call i1 @call_python(ptr %python, i64 %number, ptr %slots)
  ret i1 %fine
done:
  ret i1 true
}

; After an odd number of steps, each carry that alternates is in its spare buffer.
define internal void @copy_carries(ptr %swaps, ptr %end, ptr %slots) nounwind {
entry:
  br label %next
next:
  %swap.at = phi ptr [%swaps, %entry], [%following, %copy]
  %finished = icmp eq ptr %swap.at, %end
  br i1 %finished, label %done, label %copy
copy:
  %swap = load %Swap, ptr %swap.at
  %spare_slot = extractvalue %Swap %swap, 0
  %home_slot = extractvalue %Swap %swap, 1
  %bytes = extractvalue %Swap %swap, 2
  %spare.at = getelementptr ptr, ptr %slots, i64 %spare_slot
  %home.at = getelementptr ptr, ptr %slots, i64 %home_slot
  %spare = load ptr, ptr %spare.at
  %home = load ptr, ptr %home.at
  call void @llvm.memcpy.p0.p0.i64(ptr %home, ptr %spare, i64 %bytes, i1 false)
  %following = getelementptr %Swap, ptr %swap.at, i64 1
  br label %next
done:
  ret void
}
