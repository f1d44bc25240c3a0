; Packs an argument buffer and launches a kernel on a GPU, as a built-in function of Python. The same steps in
; Python take longer than the launch does.
;
; It takes a list of launch arguments and a stream's handle, ignores any more, and returns None. The kernel has
; either the whole buffer as its one parameter, or a parameter for each word of it.

; CUlaunchConfig: the grid, the block, shared memory, the stream, the attributes and their number
%Config = type { [3 x i32], [3 x i32], i32, ptr, ptr, i32 }

; CUlaunchAttribute: programmatic stream serialization is allowed
@pdl = private constant { i64, i32, [15 x i32] } { i64 6, i32 1, [15 x i32] zeroinitializer }
@one_integer = private constant [2 x i8] c"i\00"

declare ptr @PyBytes_AsString(ptr)
declare ptr @PyErr_Occurred()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @Py_IncRef(ptr)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; `self` is a bytes object that holds the closure.
define ptr @call(ptr %self, ptr %arguments, i64 %given) nounwind {
entry:
  %closure = call ptr @PyBytes_AsString(ptr %self)
  $unpack(GpuLaunch, %closure)
  %current_slot = alloca ptr
  %config = alloca %Config
  %buffer = alloca i64, i64 %buffer_words
  %parameters = alloca ptr, i64 %buffer_words
  %buffer_bytes = shl i64 %buffer_words, 3
  %first_slot = getelementptr %GpuLaunch, ptr %closure, i64 1
  %template = getelementptr %Slot, ptr %first_slot, i64 %slots
  call void @llvm.memcpy.p0.p0.i64(ptr %buffer, ptr %template, i64 %buffer_bytes, i1 false)
  %words = load ptr, ptr %arguments
  %stream_argument = getelementptr ptr, ptr %arguments, i64 1
  %stream_object = load ptr, ptr %stream_argument
  %stream = call ptr @PyLong_AsVoidPtr(ptr %stream_object)
  br label %visit

visit:
  %number = phi i64 [0, %entry], [%following, %next]
  %place = getelementptr i64, ptr %buffer, i64 %number
  %parameter = getelementptr ptr, ptr %parameters, i64 %number
  store ptr %place, ptr %parameter
  %is_slot = icmp ult i64 %number, %slots
  br i1 %is_slot, label %fetch, label %next
fetch:
  %slot = getelementptr %Slot, ptr %first_slot, i64 %number
  $unpack(Slot, %slot)
  %word = call ptr @PyList_GetItem(ptr %words, i64 %source)
  %missing = icmp eq ptr %word, null
  br i1 %missing, label %fail, label %sort
sort:
  %is_address = icmp eq i64 %code, 81  ; Q
  br i1 %is_address, label %store_address, label %convert
store_address:
  %pointer = call ptr @PyLong_AsVoidPtr(ptr %word)
  store ptr %pointer, ptr %place
  br label %next
convert:
  %double = call double @PyFloat_AsDouble(ptr %word)
  %is_double = icmp eq i64 %code, 100  ; d
  br i1 %is_double, label %store_double, label %store_single
store_double:
  store double %double, ptr %place
  br label %next
store_single:
  %single = fptrunc double %double to float
  store float %single, ptr %place
  br label %next
next:
  %following = add i64 %number, 1
  %more = icmp ult i64 %following, %buffer_words
  br i1 %more, label %visit, label %check
check:
  %error = call ptr @PyErr_Occurred()
  %is_sound = icmp eq ptr %error, null
  br i1 %is_sound, label %size, label %fail
size:
  %is_fixed = icmp eq i64 %points, 0
  br i1 %is_fixed, label %enter, label %divide
divide:
  %last_slot = sub i64 %slots, 1
  %count_place = getelementptr i64, ptr %buffer, i64 %last_slot
  %count = load i64, ptr %count_place
  %are_few = icmp ule i64 %count, %few
  %thread_points = select i1 %are_few, i64 1, i64 %points
  %block_points = mul i64 %thread_points, %threads
  %last_point = sub i64 %count, 1
  %last_block = udiv i64 %last_point, %block_points
  %needed = add i64 %last_block, 1
  br label %enter

; A launch blocks while the GPU's queue is full, so other threads get the GIL.
enter:
  %all_blocks = phi i64 [%blocks, %size], [%needed, %divide]
  %thread = call ptr @PyEval_SaveThread()
  store ptr null, ptr %current_slot
  call i32 %get_context(ptr %current_slot)
  %current = load ptr, ptr %current_slot
  %is_current = icmp eq ptr %current, %context
  br i1 %is_current, label %launch, label %push
push:
  %push_status = call i32 %push_context(ptr %context)
  %was_pushed = icmp eq i32 %push_status, 0
  br i1 %was_pushed, label %launch, label %leave
launch:
  %grid = trunc i64 %all_blocks to i32
  %block = trunc i64 %threads to i32
  %shared = trunc i64 %shared_bytes to i32
  %attributes = trunc i64 %uses_pdl to i32
  %with_grid = insertvalue %Config { [3 x i32] [i32 1, i32 1, i32 1], [3 x i32] [i32 1, i32 1, i32 1], i32 0,
                                     ptr null, ptr @pdl, i32 0 }, i32 %grid, 0, 0
  %with_block = insertvalue %Config %with_grid, i32 %block, 1, 0
  %with_shared = insertvalue %Config %with_block, i32 %shared, 2
  %with_stream = insertvalue %Config %with_shared, ptr %stream, 3
  %filled = insertvalue %Config %with_stream, i32 %attributes, 5
  store %Config %filled, ptr %config
  %launch_status = call i32 %launch_kernel(ptr %config, ptr %kernel, ptr %parameters, ptr null)
  br i1 %is_current, label %leave, label %pop
pop:
  call i32 %pop_context(ptr %current_slot)
  br label %leave
leave:
  %status = phi i32 [%push_status, %push], [%launch_status, %launch], [%launch_status, %pop]
  call void @PyEval_RestoreThread(ptr %thread)
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %done, label %report

done:
  call void @Py_IncRef(ptr %none)
  ret ptr %none
report:
  %raised = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %raise_error, ptr @one_integer, i32 %status)
  ret ptr %raised
fail:
  ret ptr null
}
