; Runs a program's table, whose records are described in records.py.

; slots; thread 0's scratch; scratch bytes per thread; the current %ParallelRegion; the call's %Python
%Frame = type { ptr, ptr, i64, ptr, ptr }

; What is left of each thread's share of the chunks, as `end << 32 | next`. The owner takes from the front and others
; from the back, so a thread tends to get the same rows in one region after another.
@cursors = internal global [1024 x [16 x i64]] zeroinitializer, align 128

; Whether all went well. If not, a Python exception is set.
define internal i1 @execute(ptr %commands, ptr %frame, ptr %python) nounwind {
entry:
  br label %fetch
fetch:
  %at = phi ptr [%commands, %entry], [%next, %region], [%next, %callback], [%chosen, %guard], [%next, %loop], [%next, %branch]
  %command = load %Operation, ptr %at
  %next = getelementptr %Operation, ptr %at, i64 1
  %opcode = extractvalue %Operation %command, $Operation.opcode
  %operand = extractvalue %Operation %command, $Operation.operand
  switch i64 %opcode, label %stop [ i64 $Opcode.REGION, label %region
                                    i64 $Opcode.SKIP_IF_ZERO, label %guard
                                    i64 $Opcode.CALLBACK, label %callback
                                    i64 $Opcode.LOOP, label %loop
                                    i64 $Opcode.BRANCH, label %branch ]
region:
  %address = inttoptr i64 %operand to ptr
  call void @run_region(ptr %address, ptr %frame)
  %stopped = call i1 @is_stopped(ptr %frame)
  br i1 %stopped, label %fail, label %fetch
guard:  ; Operation -1 skips the next one if the word at its %SlotOffset is 0.
  %guard.at = inttoptr i64 %operand to ptr
  %guard.pointer = load %SlotOffset, ptr %guard.at
  %guard.slot = extractvalue %SlotOffset %guard.pointer, $SlotOffset.slot
  %guard.offset = extractvalue %SlotOffset %guard.pointer, $SlotOffset.offset
  %guard.slots = load ptr, ptr %frame
  %guard.base.at = getelementptr ptr, ptr %guard.slots, i64 %guard.slot
  %guard.base = load ptr, ptr %guard.base.at
  %guard.word.at = getelementptr i8, ptr %guard.base, i64 %guard.offset
  %guard.word = load i64, ptr %guard.word.at
  %guard.zero = icmp eq i64 %guard.word, 0
  %guard.skipped = zext i1 %guard.zero to i64
  %chosen = getelementptr %Operation, ptr %next, i64 %guard.skipped
  br label %fetch
callback:
  %slots = load ptr, ptr %frame
  %fine = call i1 @call_python(ptr %python, i64 %operand, ptr %slots)
  br i1 %fine, label %fetch, label %fail
loop:
  %loop.at = inttoptr i64 %operand to ptr
  %looped = call i1 @run_loop(ptr %loop.at, ptr %frame, ptr %python)
  br i1 %looped, label %fetch, label %fail
branch:
  %branch.at = inttoptr i64 %operand to ptr
  %branched = call i1 @run_branch(ptr %branch.at, ptr %frame, ptr %python)
  br i1 %branched, label %fetch, label %fail
stop:
  ret i1 true
fail:
  ret i1 false
}

define internal void @run_region(ptr %address, ptr %frame) nounwind {
entry:
  %region = load %ParallelRegion, ptr %address
  %chunks = extractvalue %ParallelRegion %region, $ParallelRegion.batches
  %count = extractvalue %ParallelRegion %region, $ParallelRegion.length
  %threads = extractvalue %ParallelRegion %region, $ParallelRegion.threads
  %shares = extractvalue %ParallelRegion %region, $ParallelRegion.cursors
  %parallel = icmp sgt i64 %threads, 1
  br i1 %parallel, label %ask, label %alone
ask:
  ; While another Python thread has the pool, the cores are busy anyway.
  %free = call i1 @pool_take()
  br i1 %free, label %deal, label %alone
deal:
  %thread = phi i64 [0, %ask], [%next_thread, %deal]
  %share.at = getelementptr i64, ptr %shares, i64 %thread
  %share = load i64, ptr %share.at
  %cursor = getelementptr [16 x i64], ptr @cursors, i64 %thread
  store atomic i64 %share, ptr %cursor monotonic, align 8
  %next_thread = add i64 %thread, 1
  %more_threads = icmp slt i64 %next_thread, %threads
  br i1 %more_threads, label %deal, label %together
together:
  %region.at = getelementptr %Frame, ptr %frame, i64 0, i32 3
  store ptr %address, ptr %region.at
  call void @pool_run(ptr @claim_chunks, ptr %frame, i64 %threads)
  ret void
alone:
  %number = phi i64 [0, %entry], [0, %ask], [%next_number, %alone]
  %previous = phi i64 [0, %entry], [0, %ask], [%task, %alone]
  %chunk = getelementptr %Batch, ptr %chunks, i64 %number
  %task = call i64 @run_chunk(ptr %chunk, ptr %frame, i64 0, i64 %previous)
  %next_number = add i64 %number, 1
  %more_chunks = icmp slt i64 %next_number, %count
  br i1 %more_chunks, label %alone, label %done
done:
  ret void
}

; Runs the thread's own share, and then what is left of each other's.
define internal void @claim_chunks(ptr %frame, i64 %thread) nounwind {
entry:
  %region.at = getelementptr %Frame, ptr %frame, i64 0, i32 3
  %address = load ptr, ptr %region.at
  %region = load %ParallelRegion, ptr %address
  %chunks = extractvalue %ParallelRegion %region, $ParallelRegion.batches
  %threads = extractvalue %ParallelRegion %region, $ParallelRegion.threads
  br label %claim
claim:
  %owner = phi i64 [%thread, %entry], [%owner, %run], [%next_owner, %move_on]
  %previous = phi i64 [0, %entry], [%task, %run], [%previous, %move_on]
  %own = icmp eq i64 %owner, %thread
  %cursor = getelementptr [16 x i64], ptr @cursors, i64 %owner
  %step = select i1 %own, i64 1, i64 -4294967296
  %before = atomicrmw add ptr %cursor, i64 %step monotonic
  %front = and i64 %before, u0xFFFFFFFF
  %end = ashr i64 %before, 32
  %claimed = icmp slt i64 %front, %end
  br i1 %claimed, label %run, label %move_on
run:
  %back = sub i64 %end, 1
  %number = select i1 %own, i64 %front, i64 %back
  %chunk = getelementptr %Batch, ptr %chunks, i64 %number
  %task = call i64 @run_chunk(ptr %chunk, ptr %frame, i64 %thread, i64 %previous)
  br label %claim
move_on:
  %neighbour = add i64 %owner, 1
  %wraps = icmp eq i64 %neighbour, %threads
  %next_owner = select i1 %wraps, i64 0, i64 %neighbour
  %round = icmp eq i64 %next_owner, %thread
  br i1 %round, label %done, label %claim
done:
  ret void
}

; Gives the chunk's task. Unless the thread's `previous` chunk was of the same task, each call finds the first word of
; its scratch zeroed; so a function can tell whether what it left there is still valid.
define internal i64 @run_chunk(ptr %address, ptr %frame.at, i64 %thread, i64 %previous) nounwind {
entry:
  %chunk = load %Batch, ptr %address
  %calls = extractvalue %Batch %chunk, $Batch.start
  %end = extractvalue %Batch %chunk, $Batch.end
  %task = extractvalue %Batch %chunk, $Batch.task
  %frame = load %Frame, ptr %frame.at
  %slots = extractvalue %Frame %frame, 0
  %all_scratch = extractvalue %Frame %frame, 1
  %scratch_bytes = extractvalue %Frame %frame, 2
  %skipped = mul i64 %thread, %scratch_bytes
  %scratch = getelementptr i8, ptr %all_scratch, i64 %skipped
  %same = icmp eq i64 %task, %previous
  %single = icmp ne i64 %task, 0
  %resumed = and i1 %same, %single
  %listener = inttoptr i64 %thread to ptr
  %listens = extractvalue %Batch %chunk, $Batch.listens
  %deaf = icmp eq i64 %listens, 0
  br i1 %deaf, label %each, label %ask
ask:
  %stopped = call i1 @listen(ptr %frame.at, ptr %listener)
  br i1 %stopped, label %done, label %each
each:
  %call = phi ptr [%calls, %entry], [%calls, %ask], [%next, %each]
  call void @run_call(ptr %call, ptr %slots, ptr %scratch, i1 %resumed, ptr %frame.at, ptr %listener)
  %next = getelementptr %Invocation, ptr %call, i64 1
  %more = icmp ne ptr %next, %end
  br i1 %more, label %each, label %done
done:
  ret i64 %task
}

; A long kernel finds @listen and its two arguments just before its own.
define internal void @run_call(
    ptr %address, ptr %slots, ptr %scratch, i1 %resumed, ptr %frame, ptr %listener) nounwind {
entry:
  %call = load %Invocation, ptr %address
  %function = extractvalue %Invocation %call, $Invocation.function
  %pointers = extractvalue %Invocation %call, $Invocation.places
  %count = extractvalue %Invocation %call, $Invocation.length
  %first = extractvalue %Invocation %call, $Invocation.first
  %last = extractvalue %Invocation %call, $Invocation.last
  %scratch_offset = extractvalue %Invocation %call, $Invocation.scratch_offset
  %own_scratch = getelementptr i8, ptr %scratch, i64 %scratch_offset
  %words = add i64 %count, 3
  %block = alloca ptr, i64 %words
  %with_listener = insertvalue { ptr, ptr, ptr } { ptr null, ptr null, ptr @listen }, ptr %listener, 0
  %head = insertvalue { ptr, ptr, ptr } %with_listener, ptr %frame, 1
  store { ptr, ptr, ptr } %head, ptr %block
  %arguments = getelementptr ptr, ptr %block, i64 3
  br i1 %resumed, label %check, label %forget
forget:
  store i64 0, ptr %own_scratch
  br label %check
check:
  %any = icmp slt i64 %first, %last
  br i1 %any, label %resolve, label %done
resolve:
  %number = phi i64 [0, %check], [%next_number, %resolve]
  %pointer.at = getelementptr %SlotOffset, ptr %pointers, i64 %number
  %pointer = load %SlotOffset, ptr %pointer.at
  %slot = extractvalue %SlotOffset %pointer, $SlotOffset.slot
  %offset = extractvalue %SlotOffset %pointer, $SlotOffset.offset
  %private = icmp slt i64 %slot, 0
  %safe_slot = select i1 %private, i64 0, i64 %slot
  %shared.at = getelementptr ptr, ptr %slots, i64 %safe_slot
  %shared = load ptr, ptr %shared.at
  %base = select i1 %private, ptr %scratch, ptr %shared
  %argument = getelementptr i8, ptr %base, i64 %offset
  %argument.at = getelementptr ptr, ptr %arguments, i64 %number
  store ptr %argument, ptr %argument.at
  %next_number = add i64 %number, 1
  %more = icmp slt i64 %next_number, %count
  br i1 %more, label %resolve, label %run
run:
  call void %function(ptr %arguments, i64 %first, i64 %last, ptr %own_scratch)
  br label %done
done:
  ret void
}
