; The loops around the microkernels of a matrix product, for any shape and dtype. Strides are in bytes.
;
; A segment is one group of columns of one matrix of the batch, and a unit is a few rows of a segment.

%Strides = type { i64, i64, i64, i64, i64, i64 }  ; a's rows and depth; b's depth and columns; c's rows and columns
%Axis = type { i64, i64, i64, i64 }  ; a batch axis: its size, and the strides of a, b and c
%Plan = type {
  %Strides,       ; 0: of the operands
  %Strides,       ; 1: as the microkernels see them, which differs for a packed operand
  i64, i64, i64,  ; 2, 3, 4: m, n, k
  i64, i64,       ; 5, 6: the first matrix of the batch whose depth is not k, and that depth
  i64, i64,       ; 7, 8: rows per unit; units per segment
  i64, i64,       ; 9, 10: columns per group; groups
  i64, i64,       ; 11, 12: the depth and the rows of a block
  i64, i64,       ; 13, 14: columns per panel; bytes from one panel of b to the next
  ptr, ptr, ptr,  ; 15, 16, 17: the microkernels for a whole panel and for a narrower one; what packs b, or null
  ptr, i64,       ; 18, 19: what transposes a block of a, or null; where in scratch that goes
  i64,            ; 20: the columns of the transposed block, in memory
  i64             ; 21: how many batch %Axes follow, innermost first
}
%Operands = type { ptr, ptr, ptr }

declare i64 @llvm.smin.i64(i64, i64)

; The arguments are the plan, a, b and c.
define void @routine(ptr %arguments, i64 %first, i64 %last, ptr %scratch) nounwind {
entry:
  %plan.at = load ptr, ptr %arguments
  %operands.at = getelementptr ptr, ptr %arguments, i64 1
  br label %segment
segment:
  %unit = phi i64 [%first, %entry], [%next_unit, %multiply]
  %plan = load %Plan, ptr %plan.at
  %segment_units = extractvalue %Plan %plan, 8
  %groups = extractvalue %Plan %plan, 10
  %axes = extractvalue %Plan %plan, 21
  %number = udiv i64 %unit, %segment_units
  %skipped = urem i64 %unit, %segment_units
  %matrix = udiv i64 %number, %groups
  %group = urem i64 %number, %groups
  %operands = load %Operands, ptr %operands.at
  %a.start = extractvalue %Operands %operands, 0
  %b.start = extractvalue %Operands %operands, 1
  %c.start = extractvalue %Operands %operands, 2
  %axes.at = getelementptr %Plan, ptr %plan.at, i64 1
  br label %locate
locate:
  %axis = phi i64 [0, %segment], [%next_axis, %step]
  %rest = phi i64 [%matrix, %segment], [%outer, %step]
  %a = phi ptr [%a.start, %segment], [%a.next, %step]
  %b = phi ptr [%b.start, %segment], [%b.next, %step]
  %c = phi ptr [%c.start, %segment], [%c.next, %step]
  %more_axes = icmp slt i64 %axis, %axes
  br i1 %more_axes, label %step, label %multiply
step:
  %axis.at = getelementptr %Axis, ptr %axes.at, i64 %axis
  %fields = load %Axis, ptr %axis.at
  %size = extractvalue %Axis %fields, 0
  %a.stride = extractvalue %Axis %fields, 1
  %b.stride = extractvalue %Axis %fields, 2
  %c.stride = extractvalue %Axis %fields, 3
  %outer = udiv i64 %rest, %size
  %index = urem i64 %rest, %size
  %a.offset = mul i64 %index, %a.stride
  %b.offset = mul i64 %index, %b.stride
  %c.offset = mul i64 %index, %c.stride
  %a.next = getelementptr i8, ptr %a, i64 %a.offset
  %b.next = getelementptr i8, ptr %b, i64 %b.offset
  %c.next = getelementptr i8, ptr %c, i64 %c.offset
  %next_axis = add i64 %axis, 1
  br label %locate
multiply:
  %known = load %Plan, ptr %plan.at
  %m = extractvalue %Plan %known, 2
  %n = extractvalue %Plan %known, 3
  %k = extractvalue %Plan %known, 4
  %first_uneven = extractvalue %Plan %known, 5
  %last_k = extractvalue %Plan %known, 6
  %unit_rows = extractvalue %Plan %known, 7
  %group_columns = extractvalue %Plan %known, 9
  %wanted = sub i64 %last, %unit
  %left = sub i64 %segment_units, %skipped
  %units = call i64 @llvm.smin.i64(i64 %wanted, i64 %left)
  %row = mul i64 %skipped, %unit_rows
  %rows_wanted = mul i64 %units, %unit_rows
  %rows_left = sub i64 %m, %row
  %rows = call i64 @llvm.smin.i64(i64 %rows_wanted, i64 %rows_left)
  %column = mul i64 %group, %group_columns
  %columns_left = sub i64 %n, %column
  %columns = call i64 @llvm.smin.i64(i64 %group_columns, i64 %columns_left)
  %even = icmp slt i64 %matrix, %first_uneven
  %depth = select i1 %even, i64 %k, i64 %last_k
  %a.row = extractvalue %Plan %known, 0, 0
  %b.column = extractvalue %Plan %known, 0, 3
  %c.row = extractvalue %Plan %known, 0, 4
  %c.column = extractvalue %Plan %known, 0, 5
  %a.down = mul i64 %row, %a.row
  %b.across = mul i64 %column, %b.column
  %c.down = mul i64 %row, %c.row
  %c.across = mul i64 %column, %c.column
  %c.both = add i64 %c.down, %c.across
  %a.corner = getelementptr i8, ptr %a, i64 %a.down
  %b.corner = getelementptr i8, ptr %b, i64 %b.across
  %c.corner = getelementptr i8, ptr %c, i64 %c.both
  %tags_per_segment = add i64 %k, %last_k
  %tags = mul i64 %number, %tags_per_segment
  call void @sum_blocks(ptr %plan.at, ptr %a.corner, ptr %b.corner, ptr %c.corner, i64 %rows, i64 %columns,
                        i64 %depth, ptr %scratch, i64 %tags)
  %next_unit = add i64 %unit, %units
  %more = icmp slt i64 %next_unit, %last
  br i1 %more, label %segment, label %done
done:
  ret void
}

; Goes down the depth a block at a time. The first word of scratch names the block of b that lies packed behind it,
; so that a thread which takes more rows of the same segment need not pack it again.
define internal void @sum_blocks(ptr %plan.at, ptr %a, ptr %b, ptr %c, i64 %rows, i64 %columns, i64 %depth,
                                 ptr %scratch, i64 %tags) nounwind {
entry:
  %packed = getelementptr i8, ptr %scratch, i64 64
  br label %block
block:
  %done = phi i64 [0, %entry], [%next_done, %multiply]
  %plan = load %Plan, ptr %plan.at
  %a.depth = extractvalue %Plan %plan, 0, 1
  %b.depth = extractvalue %Plan %plan, 0, 2
  %block_depth = extractvalue %Plan %plan, 11
  %pack = extractvalue %Plan %plan, 17
  %left = sub i64 %depth, %done
  %this_depth = call i64 @llvm.smin.i64(i64 %block_depth, i64 %left)
  %next_done = add i64 %done, %this_depth
  %a.offset = mul i64 %done, %a.depth
  %b.offset = mul i64 %done, %b.depth
  %a.block = getelementptr i8, ptr %a, i64 %a.offset
  %b.block = getelementptr i8, ptr %b, i64 %b.offset
  %in_place = icmp eq ptr %pack, null
  br i1 %in_place, label %multiply, label %look
look:
  %tag = add i64 %tags, %next_done
  %present = load i64, ptr %scratch
  %ready = icmp eq i64 %present, %tag
  br i1 %ready, label %multiply, label %fetch
fetch:
  store i64 %tag, ptr %scratch
  %layout = load %Plan, ptr %plan.at
  %panel_columns = extractvalue %Plan %layout, 13
  %panel_bytes = extractvalue %Plan %layout, 14
  %b.column = extractvalue %Plan %layout, 0, 3
  call void %pack(ptr %b.block, ptr %packed, i64 %columns, i64 %this_depth, i64 %panel_columns, i64 %panel_bytes,
                  i64 %b.depth, i64 %b.column)
  br label %multiply
multiply:
  %panels = phi ptr [%b.block, %block], [%packed, %look], [%packed, %fetch]
  call void @multiply_block(ptr %plan.at, ptr %a.block, ptr %panels, ptr %c, i64 %rows, i64 %columns,
                            i64 %this_depth, i64 %done, ptr %scratch)
  %more = icmp slt i64 %next_done, %depth
  br i1 %more, label %block, label %finish
finish:
  ret void
}

; Adds to c, unless `add` is 0.
define internal void @multiply_block(ptr %plan.at, ptr %a, ptr %b, ptr %c, i64 %rows, i64 %columns, i64 %depth,
                                     i64 %add, ptr %scratch) nounwind {
entry:
  %strides = getelementptr %Plan, ptr %plan.at, i64 0, i32 1
  br label %down
down:
  %row = phi i64 [0, %entry], [%next_row, %below]
  %plan = load %Plan, ptr %plan.at
  %a.row = extractvalue %Plan %plan, 0, 0
  %c.row = extractvalue %Plan %plan, 0, 4
  %block_rows = extractvalue %Plan %plan, 12
  %rows_left = sub i64 %rows, %row
  %height = call i64 @llvm.smin.i64(i64 %block_rows, i64 %rows_left)
  %a.offset = mul i64 %row, %a.row
  %c.offset = mul i64 %row, %c.row
  %a.source = getelementptr i8, ptr %a, i64 %a.offset
  %c.block = getelementptr i8, ptr %c, i64 %c.offset
  %transpose = extractvalue %Plan %plan, 18
  %in_place = icmp eq ptr %transpose, null
  br i1 %in_place, label %across, label %fetch
fetch:
  %copying = load %Plan, ptr %plan.at
  %a.depth = extractvalue %Plan %copying, 0, 1
  %copy_offset = extractvalue %Plan %copying, 19
  %copy_columns = extractvalue %Plan %copying, 20
  %a.copy = getelementptr i8, ptr %scratch, i64 %copy_offset
  call void %transpose(ptr %a.source, ptr %a.copy, i64 %depth, i64 %height, i64 %copy_columns, i64 0, i64 %a.row,
                       i64 %a.depth)
  br label %across
across:
  %a.block = phi ptr [%a.source, %down], [%a.copy, %fetch], [%a.block, %across]
  %column = phi i64 [0, %down], [0, %fetch], [%next_column, %across]
  %panel = phi ptr [%b, %down], [%b, %fetch], [%next_panel, %across]
  %layout = load %Plan, ptr %plan.at
  %c.column = extractvalue %Plan %layout, 0, 5
  %panel_columns = extractvalue %Plan %layout, 13
  %panel_bytes = extractvalue %Plan %layout, 14
  %whole = extractvalue %Plan %layout, 15
  %narrow = extractvalue %Plan %layout, 16
  %columns_left = sub i64 %columns, %column
  %width = call i64 @llvm.smin.i64(i64 %panel_columns, i64 %columns_left)
  %is_whole = icmp eq i64 %width, %panel_columns
  %kernel = select i1 %is_whole, ptr %whole, ptr %narrow
  %c.across = mul i64 %column, %c.column
  %c.panel = getelementptr i8, ptr %c.block, i64 %c.across
  %next_column = add i64 %column, %width
  %next_panel = getelementptr i8, ptr %panel, i64 %panel_bytes
  call void %kernel(ptr %a.block, ptr %panel, ptr %c.panel, i64 %height, i64 %width, i64 %depth, i64 %add,
                    ptr %strides)
  %more_columns = icmp slt i64 %next_column, %columns
  br i1 %more_columns, label %across, label %below
below:
  %next_row = add i64 %row, %height
  %more_rows = icmp slt i64 %next_row, %rows
  br i1 %more_rows, label %down, label %done
done:
  ret void
}
