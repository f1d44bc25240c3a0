; A built-in function for Python that packs a kernel's frame and launches it on a GPU. The same steps in
; Python take longer than the launch does.
;
; Its arguments are a list of words and a stream's handle; any more are ignored. It returns None.

; the driver's functions to get, push and pop the current context and to launch; the context and the kernel;
; the numbers of blocks, of threads in each, of words in the frame and of slots; the function that raises
; for a driver's status; None; 1 if the kernel may start early; and then the slots and the frame, whose first
; words the slots replace
%Recipe = type { ptr, ptr, ptr, ptr, ptr, ptr, i64, i64, i64, i64, ptr, ptr, i64, [0 x %Slot] }
; the number of the word, and 0 for an address, 1 for a float64 or 2 for a float32
%Slot = type { i64, i64 }

; CUlaunchConfig: the grid, the block, shared memory, the stream, the attributes and their number
%Config = type { [3 x i32], [3 x i32], i32, ptr, ptr, i32 }

; CUlaunchAttribute: programmatic stream serialization is allowed
@early_start = private constant { i64, i32, [15 x i32] } { i64 6, i32 1, [15 x i32] zeroinitializer }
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

; `self` is a bytes object that holds a recipe. There is at least one slot.
define ptr @call(ptr %self, ptr %arguments, i64 %given) nounwind {
entry:
  %current_slot = alloca ptr
  %parameters = alloca ptr
  %config = alloca %Config
  %address = call ptr @PyBytes_AsString(ptr %self)
  %recipe = load %Recipe, ptr %address, align 1
  %get_context = extractvalue %Recipe %recipe, 0
  %push_context = extractvalue %Recipe %recipe, 1
  %pop_context = extractvalue %Recipe %recipe, 2
  %launch_kernel = extractvalue %Recipe %recipe, 3
  %context = extractvalue %Recipe %recipe, 4
  %kernel = extractvalue %Recipe %recipe, 5
  %wide_blocks = extractvalue %Recipe %recipe, 6
  %wide_threads = extractvalue %Recipe %recipe, 7
  %frame_words = extractvalue %Recipe %recipe, 8
  %slots = extractvalue %Recipe %recipe, 9
  %raise = extractvalue %Recipe %recipe, 10
  %none = extractvalue %Recipe %recipe, 11
  %wide_attributes = extractvalue %Recipe %recipe, 12
  %frame = alloca i64, i64 %frame_words
  %frame_bytes = shl i64 %frame_words, 3
  %template = getelementptr %Recipe, ptr %address, i64 0, i32 13, i64 %slots
  call void @llvm.memcpy.p0.p0.i64(ptr %frame, ptr %template, i64 %frame_bytes, i1 false)
  %words = load ptr, ptr %arguments
  %stream_argument = getelementptr ptr, ptr %arguments, i64 1
  %stream_object = load ptr, ptr %stream_argument
  %stream = call ptr @PyLong_AsVoidPtr(ptr %stream_object)
  br label %fetch

fetch:
  %number = phi i64 [0, %entry], [%following, %next]
  %slot_address = getelementptr %Recipe, ptr %address, i64 0, i32 13, i64 %number
  %slot = load %Slot, ptr %slot_address, align 1
  %source = extractvalue %Slot %slot, 0
  %kind = extractvalue %Slot %slot, 1
  %place = getelementptr i64, ptr %frame, i64 %number
  %word = call ptr @PyList_GetItem(ptr %words, i64 %source)
  %missing = icmp eq ptr %word, null
  br i1 %missing, label %fail, label %sort
sort:
  %is_address = icmp eq i64 %kind, 0
  br i1 %is_address, label %store_address, label %convert
store_address:
  %pointer = call ptr @PyLong_AsVoidPtr(ptr %word)
  store ptr %pointer, ptr %place
  br label %next
convert:
  %double = call double @PyFloat_AsDouble(ptr %word)
  %is_double = icmp eq i64 %kind, 1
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
  %more = icmp ult i64 %following, %slots
  br i1 %more, label %fetch, label %check
check:
  %error = call ptr @PyErr_Occurred()
  %is_sound = icmp eq ptr %error, null
  br i1 %is_sound, label %enter, label %fail

; A launch blocks while the GPU's queue is full, so other threads get the GIL.
enter:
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
  store ptr %frame, ptr %parameters
  %blocks = trunc i64 %wide_blocks to i32
  %threads = trunc i64 %wide_threads to i32
  %attributes = trunc i64 %wide_attributes to i32
  %with_grid = insertvalue %Config { [3 x i32] [i32 1, i32 1, i32 1], [3 x i32] [i32 1, i32 1, i32 1], i32 0,
                                     ptr null, ptr @early_start, i32 0 }, i32 %blocks, 0, 0
  %with_block = insertvalue %Config %with_grid, i32 %threads, 1, 0
  %with_stream = insertvalue %Config %with_block, ptr %stream, 3
  %whole = insertvalue %Config %with_stream, i32 %attributes, 5
  store %Config %whole, ptr %config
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
  %raised = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %raise, ptr @one_integer, i32 %status)
  ret ptr %raised
fail:
  ret ptr null
}
