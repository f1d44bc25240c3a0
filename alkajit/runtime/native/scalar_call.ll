; The fast path of a call on real scalars, as a built-in function of Python. An ODE solver makes millions of
; such calls, and packing an argument buffer in Python costs many times what the kernel does.
;
; It takes (values, outs, stream) and returns a list of results. Unless the values are all floats and small
; integers, and `outs` and `stream` are None, it passes the call on to the closure's fallback.

declare ptr @PyBytes_AsString(ptr)
declare void @PyErr_Clear()
declare ptr @PyErr_Occurred()
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyList_New(i64)
declare i32 @PyList_SetItem(ptr, i64, ptr)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare ptr @PySequence_GetItem(ptr, i64)
declare i64 @PySequence_Size(ptr)
declare void @Py_DecRef(ptr)
declare double @llvm.fabs.f64(double)

; `self` is a bytes object that holds the closure. `values` is a list or a tuple. There is at least one result.
define ptr @call(ptr %self, ptr %parameters, i64 %three) nounwind {
entry:
  %closure = call ptr @PyBytes_AsString(ptr %self)
  $unpack(ScalarCall, %closure)
  %sources = getelementptr %ScalarCall, ptr %closure, i64 1
  %call = load [3 x ptr], ptr %parameters
  %values = extractvalue [3 x ptr] %call, 0
  %outs = extractvalue [3 x ptr] %call, 1
  %stream = extractvalue [3 x ptr] %call, 2
  %type_offset = sub i64 %header, 8
  %count_word = add i64 %operands, %results
  %words = add i64 %count_word, 1
  %buffer = alloca i64, i64 %words
  %numbers = alloca double, i64 %arguments
  %given = call i64 @PySequence_Size(ptr %values)
  %has_all_values = icmp eq i64 %given, %arguments
  %lacks_outs = icmp eq ptr %outs, %none
  %lacks_stream = icmp eq ptr %stream, %none
  %is_plain = and i1 %lacks_outs, %lacks_stream
  %fits = and i1 %has_all_values, %is_plain
  br i1 %fits, label %reading, label %decline

reading:
  %argument = phi i64 [0, %entry], [%next_argument, %keep]
  %unread = icmp ult i64 %argument, %arguments
  br i1 %unread, label %check, label %packing
check:
  %value = call ptr @PySequence_GetItem(ptr %values, i64 %argument)
  call void @Py_DecRef(ptr %value)  ; the sequence keeps it alive
  %type_slot = getelementptr i8, ptr %value, i64 %type_offset
  %type = load ptr, ptr %type_slot
  %is_float = icmp eq ptr %type, %float
  %is_float64 = icmp eq ptr %type, %float64
  %is_int = icmp eq ptr %type, %int
  %is_real = or i1 %is_float, %is_float64
  %is_number = or i1 %is_real, %is_int
  br i1 %is_number, label %convert, label %decline
convert:
  %number = call double @PyFloat_AsDouble(ptr %value)
  br i1 %is_int, label %check_range, label %keep
check_range:
  %error = call ptr @PyErr_Occurred()
  %overflowed = icmp ne ptr %error, null
  br i1 %overflowed, label %forget, label %check_size
check_size:
  %size = call double @llvm.fabs.f64(double %number)
  %is_small = fcmp olt double %size, %integer_limit
  br i1 %is_small, label %keep, label %decline
keep:
  %number_slot = getelementptr double, ptr %numbers, i64 %argument
  store double %number, ptr %number_slot
  %next_argument = add i64 %argument, 1
  br label %reading

packing:
  %operand = phi i64 [0, %reading], [%next_operand, %pack]
  %unpacked = icmp ult i64 %operand, %operands
  br i1 %unpacked, label %pack, label %start_list
pack:
  %source_slot = getelementptr i64, ptr %sources, i64 %operand
  %source = load i64, ptr %source_slot, align 1
  %scalar_slot = getelementptr double, ptr %numbers, i64 %source
  %scalar = load double, ptr %scalar_slot
  %operand_slot = getelementptr i64, ptr %buffer, i64 %operand
  store double %scalar, ptr %operand_slot
  %next_operand = add i64 %operand, 1
  br label %packing

; A numpy.float64 is a Python float, so the kernel writes each result right behind an object's header.
start_list:
  %list = call ptr @PyList_New(i64 %results)
  %no_list = icmp eq ptr %list, null
  br i1 %no_list, label %fail, label %make_result
make_result:
  %result = phi i64 [0, %start_list], [%next_result, %place]
  %object = call ptr %allocate(ptr %result_type, i64 0)
  %no_object = icmp eq ptr %object, null
  br i1 %no_object, label %fail, label %place
place:
  call i32 @PyList_SetItem(ptr %list, i64 %result, ptr %object)
  %destination = getelementptr i8, ptr %object, i64 %header
  %result_word = add i64 %operands, %result
  %result_slot = getelementptr i64, ptr %buffer, i64 %result_word
  store ptr %destination, ptr %result_slot
  %next_result = add i64 %result, 1
  %more = icmp ult i64 %next_result, %results
  br i1 %more, label %make_result, label %run
run:
  %count_slot = getelementptr i64, ptr %buffer, i64 %count_word
  store i64 1, ptr %count_slot
  call void %kernel(ptr %buffer, i64 0, i64 1)
  ret ptr %list

fail:
  call void @Py_DecRef(ptr %list)
  ret ptr null
forget:
  call void @PyErr_Clear()
  br label %decline
decline:
  %other = call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %fallback, ptr %values, ptr %outs, ptr %stream, ptr null)
  ret ptr %other
}
