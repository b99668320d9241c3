; Loops and branches. A body runs as a program of its own, on slots of its own: null, its workspace, inputs and outputs.

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; Makes the body's frame from that of the program around it.
define internal void @enter_body(ptr %nested.at, ptr %outer.at, ptr %frame.at, ptr %slots) nounwind {
entry:
  %nested = load %Bodies, ptr %nested.at
  %pointers = extractvalue %Bodies %nested, $Bodies.places
  %count = extractvalue %Bodies %nested, $Bodies.length
  %outer = load %Frame, ptr %outer.at
  %outer_slots = extractvalue %Frame %outer, 0
  %frame = insertvalue %Frame %outer, ptr %slots, 0
  store %Frame %frame, ptr %frame.at
  store ptr null, ptr %slots
  br label %bind
bind:
  %number = phi i64 [0, %entry], [%next_number, %bind]
  %pointer.at = getelementptr %SlotOffset, ptr %pointers, i64 %number
  %pointer = load %SlotOffset, ptr %pointer.at
  %slot = extractvalue %SlotOffset %pointer, $SlotOffset.slot
  %offset = extractvalue %SlotOffset %pointer, $SlotOffset.offset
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
  %nested = load %Bodies, ptr %nested.at
  %count = extractvalue %Bodies %nested, $Bodies.length
  %slot_count = add i64 %count, 1
  %slots = alloca ptr, i64 %slot_count
  call void @enter_body(ptr %nested.at, ptr %outer, ptr %frame, ptr %slots)
  %first_input.at = getelementptr ptr, ptr %slots, i64 2
  %first_input = load ptr, ptr %first_input.at
  %index = load i64, ptr %first_input
  %bodies = extractvalue %Bodies %nested, $Bodies.commands
  %body.at = getelementptr ptr, ptr %bodies, i64 %index
  %body = load ptr, ptr %body.at
  %fine = call i1 @execute(ptr %body, ptr %frame, ptr %python)
  ret i1 %fine
}

define internal i1 @run_loop(ptr %nested.at, ptr %outer, ptr %python) nounwind {
entry:
  %frame = alloca %Frame
  %nested = load %Bodies, ptr %nested.at
  %count = extractvalue %Bodies %nested, $Bodies.length
  %bodies = extractvalue %Bodies %nested, $Bodies.commands
  %length = extractvalue %Bodies %nested, $Bodies.most_steps
  %conditional = extractvalue %Bodies %nested, $Bodies.conditional
  %moves = extractvalue %Bodies %nested, $Bodies.moves
  %moves_end = extractvalue %Bodies %nested, $Bodies.moves_end
  %swaps = extractvalue %Bodies %nested, $Bodies.swaps
  %swaps_end = extractvalue %Bodies %nested, $Bodies.swaps_end
  %cycles = extractvalue %Bodies %nested, $Bodies.step_cycles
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
  %moving = extractvalue %Move %one_move, $Move.slot
  %stride = extractvalue %Move %one_move, $Move.stride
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
  %old_slot = extractvalue %Swap %one_swap, $Swap.before
  %new_slot = extractvalue %Swap %one_swap, $Swap.after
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
  %cycles.at = getelementptr %Bodies, ptr %nested.at, i64 0, i32 $Bodies.step_cycles
  %cycles = load i64, ptr %cycles.at
  %unheard.at = getelementptr %Python, ptr %python, i64 0, i32 3
  %before = load i64, ptr %unheard.at
  %unheard = add i64 %before, %cycles
  store i64 %unheard, ptr %unheard.at
  %due = icmp sgt i64 %unheard, 100000000
  br i1 %due, label %call, label %done
call:
  store i64 0, ptr %unheard.at
  %fine = call i1 @call_python(ptr %python, i64 0, ptr %slots)  ; Callback 0 does nothing.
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
  %spare_slot = extractvalue %Swap %swap, $Swap.before
  %home_slot = extractvalue %Swap %swap, $Swap.after
  %bytes = extractvalue %Swap %swap, $Swap.nbytes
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
