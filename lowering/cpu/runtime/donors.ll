; Checks the arguments that a program updates in place: each must be a writable array that overlaps no other argument.

%Extent = type { i64, i64, i64 }  ; first address; end; whether it is written to

declare void @qsort(ptr, i64, i64, ptr)

; `slots` has the address of each argument's data, which is known to be dense.
define internal i1 @donors_fit(ptr %specs, ptr %arguments, i64 %count, ptr %slots) nounwind noinline {
entry:
  %extents = alloca %Extent, i64 %count
  br label %next
next:
  %number = phi i64 [0, %entry], [%next_number, %note], [%next_number, %flags]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %note, label %sort
note:
  %next_number = add i64 %number, 1
  %spec.at = getelementptr %Spec, ptr %specs, i64 %number
  %spec = load %Spec, ptr %spec.at
  %nbytes = extractvalue %Spec %spec, $Spec.nbytes
  %donor = extractvalue %Spec %spec, $Spec.donor
  %slot = getelementptr i64, ptr %slots, i64 %number
  %start = load i64, ptr %slot
  %end = add i64 %start, %nbytes
  %with_start = insertvalue %Extent zeroinitializer, i64 %start, 0
  %with_end = insertvalue %Extent %with_start, i64 %end, 1
  %extent = insertvalue %Extent %with_end, i64 %donor, 2
  %extent.at = getelementptr %Extent, ptr %extents, i64 %number
  store %Extent %extent, ptr %extent.at
  %only_read = icmp eq i64 %donor, 0
  br i1 %only_read, label %next, label %kind
kind:
  %argument.at = getelementptr ptr, ptr %arguments, i64 %number
  %argument = load ptr, ptr %argument.at
  %type.at = getelementptr %Object, ptr %argument, i64 0, i32 1
  %type = load ptr, ptr %type.at
  %is_array = icmp eq ptr %type, @PyArray_Type
  br i1 %is_array, label %flags, label %no
flags:
  %flags.at = getelementptr %Array, ptr %argument, i64 0, i32 7
  %all_flags = load i32, ptr %flags.at
  %flag = and i32 %all_flags, 1024  ; NPY_ARRAY_WRITEABLE
  %writable = icmp ne i32 %flag, 0
  br i1 %writable, label %next, label %no
sort:
  call void @qsort(ptr %extents, i64 %count, i64 24, ptr @by_start)
  %apart = call i1 @are_apart(ptr %extents, i64 %count)
  ret i1 %apart
no:
  ret i1 false
}

define internal i32 @by_start(ptr %a.at, ptr %b.at) nounwind {
  %a = load i64, ptr %a.at
  %b = load i64, ptr %b.at
  %before = icmp ult i64 %a, %b
  %after = icmp ugt i64 %a, %b
  %not_before = zext i1 %after to i32
  %order = select i1 %before, i32 -1, i32 %not_before
  ret i32 %order
}

; The extents are sorted. `reach` is the furthest end of those before, and `written_reach` that of the written ones.
define internal i1 @are_apart(ptr %extents, i64 %count) nounwind {
entry:
  br label %next
next:
  %number = phi i64 [0, %entry], [%next_number, %one]
  %reach = phi i64 [0, %entry], [%next_reach, %one]
  %written_reach = phi i64 [0, %entry], [%next_written_reach, %one]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %one, label %yes
one:
  %next_number = add i64 %number, 1
  %extent.at = getelementptr %Extent, ptr %extents, i64 %number
  %extent = load %Extent, ptr %extent.at
  %start = extractvalue %Extent %extent, 0
  %end = extractvalue %Extent %extent, 1
  %donor = extractvalue %Extent %extent, 2
  %written = icmp ne i64 %donor, 0
  %limit = select i1 %written, i64 %reach, i64 %written_reach
  %inside = icmp ult i64 %start, %limit
  %filled = icmp ult i64 %start, %end
  %overlaps = and i1 %inside, %filled
  %further = icmp ugt i64 %end, %reach
  %next_reach = select i1 %further, i64 %end, i64 %reach
  %written_further = and i1 %written, %filled
  %next_written_reach = select i1 %written_further, i64 %end, i64 %written_reach
  br i1 %overlaps, label %no, label %next
yes:
  ret i1 true
no:
  ret i1 false
}
