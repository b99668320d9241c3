; The way in from Python: a METH_FASTCALL builtin that checks its arguments, makes the outputs and runs the table.
; Its `self` is a tuple of the table (an array that starts with an %TableHead) and the function that serves library calls.

%Object = type { i64, ptr }  ; reference count; type
%Scalar = type { %Object, i64 }  ; NumPy's scalars and Python's float hold their value right after the header
%Array = type { %Object, ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; data; rank; shape; strides; base; dtype; flags

; The function; a tuple of what owns the call's memory; the saved thread state, or null; cycles since it saw signals;
; whether a signal's handler has raised; when it last saw signals, in nanoseconds
%Python = type { ptr, ptr, ptr, i64, i64, i64 }

@method_name = internal constant [9 x i8] c"try_call\00"
@method = global { ptr, ptr, i32, ptr } { ptr @method_name, ptr @try_call, i32 128, ptr null }
@callback_format = internal constant [4 x i8] c"LLO\00"

@_Py_NoneStruct = external global %Object
@_Py_TrueStruct = external global %Object
@PyLong_Type = external global %Object
@PyBool_Type = external global %Object
@PyArray_Type = external global %Object

declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyTuple_New(i64)
declare i64 @PyTuple_Size(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare ptr @PyArray_NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare ptr @PyArray_Return(ptr)
declare ptr @PyDataMem_SetHandler(ptr)

; The slots are: null, so that constants can be addressed too; the arena; the inputs; the outputs.
define internal ptr @try_call(ptr %self, ptr %arguments, i64 %count) nounwind {
start:
  %arena.at = alloca ptr
  %table = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %entry.at = call ptr @data_of(ptr %table)
  %entry = load %TableHead, ptr %entry.at
  %input_count = extractvalue %TableHead %entry, $TableHead.input_count
  %right_count = icmp eq i64 %count, %input_count
  br i1 %right_count, label %check, label %decline
check:
  %output_count = extractvalue %TableHead %entry, $TableHead.output_count
  %array_count = add i64 %count, %output_count
  %slot_count = add i64 %array_count, 2
  %slots = alloca ptr, i64 %slot_count
  %cells = alloca i64, i64 %count
  %input_slots = getelementptr ptr, ptr %slots, i64 2
  %input_specs = extractvalue %TableHead %entry, $TableHead.inputs
  %usable = call i1 @accept_all(ptr %input_specs, ptr %arguments, i64 %count, ptr %input_slots, ptr %cells)
  br i1 %usable, label %any_donors, label %decline
any_donors:
  %has_donors = extractvalue %TableHead %entry, $TableHead.has_donors
  %no_donors = icmp eq i64 %has_donors, 0
  br i1 %no_donors, label %prepare, label %donors
donors:
  %fit = call i1 @donors_fit(ptr %input_specs, ptr %arguments, i64 %count, ptr %input_slots)
  br i1 %fit, label %prepare, label %decline
prepare:
  %results = call ptr @PyTuple_New(i64 %output_count)
  %no_results = icmp eq ptr %results, null
  br i1 %no_results, label %fail, label %allocate
allocate:
  %stack_bytes = extractvalue %TableHead %entry, $TableHead.stack_bytes
  %stack = alloca i8, i64 %stack_bytes, align 64
  store ptr null, ptr %slots
  %arena_slot = getelementptr ptr, ptr %slots, i64 1
  store ptr %stack, ptr %arena_slot
  store ptr null, ptr %arena.at
  %allocated = call i1 @allocate_with_handler(ptr %entry.at, ptr %arguments, ptr %results, ptr %arena.at, ptr %slots)
  %arena = load ptr, ptr %arena.at
  br i1 %allocated, label %run, label %clean_up
run:
  %ran = call i1 @run_program(ptr %self, ptr %entry.at, ptr %slots, ptr %arguments, ptr %results, ptr %arena)
  br label %clean_up
clean_up:
  %fine = phi i1 [false, %allocate], [%ran, %run]
  call void @Py_DecRef(ptr %arena)
  br i1 %fine, label %finish, label %fail
finish:
  %output_specs = extractvalue %TableHead %entry, $TableHead.outputs
  %finished = call i1 @unwrap_scalars(ptr %output_specs, ptr %results, i64 %output_count)
  br i1 %finished, label %done, label %fail
done:
  ret ptr %results
fail:
  call void @Py_DecRef(ptr %results)
  ret ptr null
decline:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
}

define internal ptr @data_of(ptr %array) nounwind {
  %data.at = getelementptr %Array, ptr %array, i64 0, i32 1
  %data = load ptr, ptr %data.at
  ret ptr %data
}

define internal i1 @accept_all(ptr %specs, ptr %arguments, i64 %count, ptr %slots, ptr %cells) nounwind {
entry:
  br label %next
next:
  %number = phi i64 [0, %entry], [%next_number, %one]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %one, label %yes
one:
  %spec = getelementptr %Spec, ptr %specs, i64 %number
  %argument.at = getelementptr ptr, ptr %arguments, i64 %number
  %argument = load ptr, ptr %argument.at
  %cell = getelementptr i64, ptr %cells, i64 %number
  %data = call ptr @accept(ptr %spec, ptr %argument, ptr %cell)
  %slot = getelementptr ptr, ptr %slots, i64 %number
  store ptr %data, ptr %slot
  %next_number = add i64 %number, 1
  %refused = icmp eq ptr %data, null
  br i1 %refused, label %no, label %next
yes:
  ret i1 true
no:
  ret i1 false
}

; The address of the argument's data, or null if it cannot be used as it is. An int or a bool is unpacked into `cell`.
define internal ptr @accept(ptr %spec.at, ptr %argument, ptr %cell) nounwind {
entry:
  %overflow.at = alloca i32
  %spec = load %Spec, ptr %spec.at
  %type.at = getelementptr %Object, ptr %argument, i64 0, i32 1
  %type = load ptr, ptr %type.at
  %is_array = icmp eq ptr %type, @PyArray_Type
  br i1 %is_array, label %array, label %scalar
array:
  %fields = load %Array, ptr %argument
  %dtype = extractvalue %Array %fields, 6
  %wanted_dtype = extractvalue %Spec %spec, $Spec.dtype
  %right_dtype = icmp eq ptr %dtype, %wanted_dtype
  %narrow_rank = extractvalue %Array %fields, 2
  %rank = sext i32 %narrow_rank to i64
  %wanted_rank = extractvalue %Spec %spec, $Spec.rank
  %right_rank = icmp eq i64 %rank, %wanted_rank
  %flags = extractvalue %Array %fields, 7
  %layout = and i32 %flags, 257  ; NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED
  %right_layout = icmp eq i32 %layout, 257
  %right_type = and i1 %right_dtype, %right_rank
  %promising = and i1 %right_type, %right_layout
  %shape = extractvalue %Array %fields, 3
  %wanted_shape = extractvalue %Spec %spec, $Spec.shape
  br i1 %promising, label %next_axis, label %refuse
next_axis:
  %axis = phi i64 [0, %array], [%following, %compare]
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %compare, label %use_array
compare:
  %size.at = getelementptr i64, ptr %shape, i64 %axis
  %size = load i64, ptr %size.at
  %wanted_size.at = getelementptr i64, ptr %wanted_shape, i64 %axis
  %wanted_size = load i64, ptr %wanted_size.at
  %following = add i64 %axis, 1
  %right_size = icmp eq i64 %size, %wanted_size
  br i1 %right_size, label %next_axis, label %refuse
use_array:
  %data = extractvalue %Array %fields, 1
  ret ptr %data
scalar:
  %numpy_type = extractvalue %Spec %spec, $Spec.numpy_type
  %python_type = extractvalue %Spec %spec, $Spec.python_type
  %is_numpy = icmp eq ptr %type, %numpy_type
  %is_python = icmp eq ptr %type, %python_type
  %is_either = or i1 %is_numpy, %is_python
  br i1 %is_either, label %maybe_int, label %refuse
maybe_int:
  %is_int = icmp eq ptr %type, @PyLong_Type
  br i1 %is_int, label %int, label %maybe_bool
int:
  %integer = call i64 @PyLong_AsLongLongAndOverflow(ptr %argument, ptr %overflow.at)
  store i64 %integer, ptr %cell
  %overflow = load i32, ptr %overflow.at
  %fits = icmp eq i32 %overflow, 0
  br i1 %fits, label %use_cell, label %refuse
maybe_bool:
  %is_bool = icmp eq ptr %type, @PyBool_Type
  br i1 %is_bool, label %bool, label %use_value
bool:
  %truth = icmp eq ptr %argument, @_Py_TrueStruct
  %byte = zext i1 %truth to i8
  store i8 %byte, ptr %cell
  br label %use_cell
use_cell:
  ret ptr %cell
use_value:
  %value = getelementptr %Scalar, ptr %argument, i64 0, i32 1
  ret ptr %value
refuse:
  ret ptr null
}

define internal i1 @allocate_with_handler(
    ptr %entry.at, ptr %arguments, ptr %results, ptr %arena.at, ptr %slots) nounwind {
start:
  %error_type.at = alloca ptr
  %error.at = alloca ptr
  %traceback.at = alloca ptr
  %handler.at = getelementptr %TableHead, ptr %entry.at, i64 0, i32 $TableHead.handler
  %handler = load ptr, ptr %handler.at
  %plain = icmp eq ptr %handler, null
  br i1 %plain, label %without, label %install
without:
  %done = call i1 @allocate(ptr %entry.at, ptr %arguments, ptr %results, ptr %arena.at, ptr %slots)
  ret i1 %done
install:
  %previous = call ptr @PyDataMem_SetHandler(ptr %handler)
  %refused = icmp eq ptr %previous, null
  br i1 %refused, label %fail, label %with
with:
  %allocated = call i1 @allocate(ptr %entry.at, ptr %arguments, ptr %results, ptr %arena.at, ptr %slots)
  call void @PyErr_Fetch(ptr %error_type.at, ptr %error.at, ptr %traceback.at)
  %ours = call ptr @PyDataMem_SetHandler(ptr %previous)
  call void @Py_DecRef(ptr %previous)
  call void @Py_DecRef(ptr %ours)
  br i1 %allocated, label %succeed, label %raise
succeed:
  %restored = icmp ne ptr %ours, null
  ret i1 %restored
raise:
  %error_type = load ptr, ptr %error_type.at
  %error = load ptr, ptr %error.at
  %traceback = load ptr, ptr %traceback.at
  call void @PyErr_Restore(ptr %error_type, ptr %error, ptr %traceback)
  br label %fail
fail:
  ret i1 false
}

; Makes the outputs, and the arena unless it is on the stack.
define internal i1 @allocate(ptr %entry.at, ptr %arguments, ptr %results, ptr %arena.at, ptr %slots) nounwind {
start:
  %entry = load %TableHead, ptr %entry.at
  %input_count = extractvalue %TableHead %entry, $TableHead.input_count
  %specs = extractvalue %TableHead %entry, $TableHead.outputs
  %count = extractvalue %TableHead %entry, $TableHead.output_count
  %arena_spec = extractvalue %TableHead %entry, $TableHead.arena
  %first_slot = add i64 %input_count, 2
  %output_slots = getelementptr ptr, ptr %slots, i64 %first_slot
  br label %next
next:
  %number = phi i64 [0, %start], [%next_number, %keep]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %output, label %outputs_done
output:
  %spec = getelementptr %Spec, ptr %specs, i64 %number
  %slot = getelementptr ptr, ptr %output_slots, i64 %number
  %array = call ptr @result_array(ptr %spec, ptr %arguments, ptr %slot)
  %failed = icmp eq ptr %array, null
  br i1 %failed, label %fail, label %keep
keep:
  call i32 @PyTuple_SetItem(ptr %results, i64 %number, ptr %array)
  %next_number = add i64 %number, 1
  br label %next
outputs_done:
  %on_stack = icmp eq ptr %arena_spec, null
  br i1 %on_stack, label %succeed, label %heap
heap:
  %arena_slot = getelementptr ptr, ptr %slots, i64 1
  %arena = call ptr @new_array(ptr %arena_spec, ptr %arena_slot)
  store ptr %arena, ptr %arena.at
  %made = icmp ne ptr %arena, null
  ret i1 %made
succeed:
  ret i1 true
fail:
  ret i1 false
}

; A new reference to the argument that holds the result, or else a new array.
define internal ptr @result_array(ptr %spec.at, ptr %arguments, ptr %slot) nounwind {
entry:
  %donor.at = getelementptr %Spec, ptr %spec.at, i64 0, i32 $Spec.donor
  %donor = load i64, ptr %donor.at
  %fresh = icmp eq i64 %donor, 0
  br i1 %fresh, label %make, label %reuse
make:
  %made = call ptr @new_array(ptr %spec.at, ptr %slot)
  ret ptr %made
reuse:
  %number = sub i64 %donor, 1
  %argument.at = getelementptr ptr, ptr %arguments, i64 %number
  %argument = load ptr, ptr %argument.at
  call void @Py_IncRef(ptr %argument)
  %data = call ptr @data_of(ptr %argument)
  store ptr %data, ptr %slot
  ret ptr %argument
}

define internal ptr @new_array(ptr %spec.at, ptr %slot) nounwind {
  %spec = load %Spec, ptr %spec.at
  %dtype = extractvalue %Spec %spec, $Spec.dtype
  %wide_rank = extractvalue %Spec %spec, $Spec.rank
  %rank = trunc i64 %wide_rank to i32
  %shape = extractvalue %Spec %spec, $Spec.shape
  call void @Py_IncRef(ptr %dtype)  ; NumPy takes this reference.
  %array = call ptr @PyArray_NewFromDescr(
    ptr @PyArray_Type, ptr %dtype, i32 %rank, ptr %shape, ptr null, ptr null, i32 0, ptr null)
  %failed = icmp eq ptr %array, null
  br i1 %failed, label %done, label %note
note:
  %data = call ptr @data_of(ptr %array)
  store ptr %data, ptr %slot
  br label %done
done:
  ret ptr %array
}

define internal i1 @run_program(
    ptr %self, ptr %entry.at, ptr %slots, ptr %arguments, ptr %results, ptr %arena) nounwind {
start:
  %frame.at = alloca %Frame
  %python.at = alloca %Python
  %entry = load %TableHead, ptr %entry.at
  %arena_slot = getelementptr ptr, ptr %slots, i64 1
  %memory = load ptr, ptr %arena_slot
  %scratch_offset = extractvalue %TableHead %entry, $TableHead.scratch_offset
  %scratch_bytes = extractvalue %TableHead %entry, $TableHead.scratch_bytes
  %scratch = getelementptr i8, ptr %memory, i64 %scratch_offset
  %with_slots = insertvalue %Frame zeroinitializer, ptr %slots, 0
  %with_scratch = insertvalue %Frame %with_slots, ptr %scratch, 1
  %with_python = insertvalue %Frame %with_scratch, ptr %python.at, 4
  %frame = insertvalue %Frame %with_python, i64 %scratch_bytes, 2
  store %Frame %frame, ptr %frame.at
  %commands = extractvalue %TableHead %entry, $TableHead.commands
  %releases = extractvalue %TableHead %entry, $TableHead.releases_gil
  %function = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %with_function = insertvalue %Python zeroinitializer, ptr %function, 0
  %without_owners = insertvalue %Python %with_function, ptr @_Py_NoneStruct, 1
  store %Python %without_owners, ptr %python.at
  %lends_memory = extractvalue %TableHead %entry, $TableHead.lends_memory
  %native = icmp eq i64 %lends_memory, 0
  br i1 %native, label %ready, label %gather
gather:
  %count = extractvalue %TableHead %entry, $TableHead.input_count
  %gathered = call ptr @gather_owners(ptr %arguments, i64 %count, ptr %results, ptr %arena)
  %python = insertvalue %Python %with_function, ptr %gathered, 1
  store %Python %python, ptr %python.at
  %failed = icmp eq ptr %gathered, null
  br i1 %failed, label %done, label %ready
ready:
  %owners = phi ptr [null, %start], [%gathered, %gather]
  %keeps = icmp eq i64 %releases, 0
  br i1 %keeps, label %holding, label %released
holding:
  %ran_holding = call i1 @execute(ptr %commands, ptr %frame.at, ptr %python.at)
  call void @Py_DecRef(ptr %owners)
  br label %done
released:
  %state = call ptr @PyEval_SaveThread()
  %state.at = getelementptr %Python, ptr %python.at, i64 0, i32 2
  store ptr %state, ptr %state.at
  %ran_released = call i1 @execute(ptr %commands, ptr %frame.at, ptr %python.at)
  call void @PyEval_RestoreThread(ptr %state)
  call void @Py_DecRef(ptr %owners)
  br label %done
done:
  %fine = phi i1 [false, %gather], [%ran_holding, %holding], [%ran_released, %released]
  ret i1 %fine
}

; Views that a library call is given may outlive it, in a traceback for one, so they hold on to this tuple.
define internal ptr @gather_owners(ptr %arguments, i64 %count, ptr %results, ptr %arena) nounwind {
entry:
  %output_count = call i64 @PyTuple_Size(ptr %results)
  %array_count = add i64 %count, %output_count
  %size = add i64 %array_count, 1
  %owners = call ptr @PyTuple_New(i64 %size)
  %failed = icmp eq ptr %owners, null
  br i1 %failed, label %done, label %next
next:
  %number = phi i64 [0, %entry], [%next_number, %put]
  %is_input = icmp slt i64 %number, %count
  br i1 %is_input, label %input, label %other
input:
  %argument.at = getelementptr ptr, ptr %arguments, i64 %number
  %argument = load ptr, ptr %argument.at
  br label %put
other:
  %is_output = icmp slt i64 %number, %array_count
  br i1 %is_output, label %output, label %put
output:
  %position = sub i64 %number, %count
  %result = call ptr @PyTuple_GetItem(ptr %results, i64 %position)
  br label %put
put:
  %owner = phi ptr [%argument, %input], [%result, %output], [%arena, %other]
  call void @Py_IncRef(ptr %owner)
  call i32 @PyTuple_SetItem(ptr %owners, i64 %number, ptr %owner)
  %next_number = add i64 %number, 1
  %more = icmp slt i64 %next_number, %size
  br i1 %more, label %next, label %done
done:
  ret ptr %owners
}

define internal i1 @call_python(ptr %python.at, i64 %number, ptr %slots) nounwind {
entry:
  %python = load %Python, ptr %python.at
  %function = extractvalue %Python %python, 0
  %owners = extractvalue %Python %python, 1
  %state = extractvalue %Python %python, 2
  %held = icmp eq ptr %state, null
  br i1 %held, label %call, label %acquire
acquire:
  call void @PyEval_RestoreThread(ptr %state)
  br label %call
call:
  %address = ptrtoint ptr %slots to i64
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
    ptr %function, ptr @callback_format, i64 %number, i64 %address, ptr %owners)
  call void @Py_DecRef(ptr %result)
  br i1 %held, label %done, label %release
release:
  call ptr @PyEval_SaveThread()
  br label %done
done:
  %fine = icmp ne ptr %result, null
  ret i1 %fine
}

; Replaces each new result of rank 0 by a NumPy scalar.
define internal i1 @unwrap_scalars(ptr %specs, ptr %results, i64 %count) nounwind {
entry:
  br label %next
next:
  %number = phi i64 [0, %entry], [%next_number, %look], [%next_number, %replace]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %look, label %succeed
look:
  %next_number = add i64 %number, 1
  %rank.at = getelementptr %Spec, ptr %specs, i64 %number, i32 $Spec.rank
  %rank = load i64, ptr %rank.at
  %donor.at = getelementptr %Spec, ptr %specs, i64 %number, i32 $Spec.donor
  %donor = load i64, ptr %donor.at
  %either = or i64 %rank, %donor
  %is_scalar = icmp eq i64 %either, 0
  br i1 %is_scalar, label %unwrap, label %next
unwrap:
  %array = call ptr @PyTuple_GetItem(ptr %results, i64 %number)
  call void @Py_IncRef(ptr %array)  ; NumPy takes this reference.
  %scalar = call ptr @PyArray_Return(ptr %array)
  %failed = icmp eq ptr %scalar, null
  br i1 %failed, label %fail, label %replace
replace:
  call i32 @PyTuple_SetItem(ptr %results, i64 %number, ptr %scalar)
  br label %next
succeed:
  ret i1 true
fail:
  ret i1 false
}
