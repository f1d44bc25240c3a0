; What SciPy's integrators call for each point: it runs a kernel of float64 scalars and one result.
; It writes only to its own stack, so threads can share it.

declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i64 @PyThread_get_thread_ident()
declare i32 @PyThreadState_SetAsyncExc(i64, ptr)

define double @integrand(i32 %count, ptr %values, ptr %closure) nounwind {
entry:
  %result = alloca double
  %has_closure = icmp ne ptr %closure, null
  br i1 %has_closure, label %check, label %give_up
check:
  $unpack(Integrand, %closure)
  %sources = getelementptr %Integrand, ptr %closure, i64 1
  %count_word = add i64 %operands, 1
  %words = add i64 %operands, 2
  %buffer = alloca i64, i64 %words
  %given = sext i32 %count to i64
  %fits = icmp eq i64 %given, %arguments
  br i1 %fits, label %packing, label %refuse

packing:
  %operand = phi i64 [0, %check], [%next_operand, %pack]
  %unpacked = icmp ult i64 %operand, %operands
  br i1 %unpacked, label %pack, label %run
pack:
  %source_slot = getelementptr i64, ptr %sources, i64 %operand
  %source = load i64, ptr %source_slot
  %value_slot = getelementptr double, ptr %values, i64 %source
  %value = load double, ptr %value_slot
  %operand_slot = getelementptr i64, ptr %buffer, i64 %operand
  store double %value, ptr %operand_slot
  %next_operand = add i64 %operand, 1
  br label %packing
run:
  %result_slot = getelementptr i64, ptr %buffer, i64 %operands
  store ptr %result, ptr %result_slot
  %count_slot = getelementptr i64, ptr %buffer, i64 %count_word
  store i64 1, ptr %count_slot
  call void %kernel(ptr %buffer, i64 0, i64 1)
  %computed = load double, ptr %result
  ret double %computed

; SciPy never looks for an error, and one that is simply set would surface as a SystemError.
; This one is raised as soon as the thread is back in Python.
refuse:
  %state = call i32 @PyGILState_Ensure()
  %thread = call i64 @PyThread_get_thread_ident()
  call i32 @PyThreadState_SetAsyncExc(i64 %thread, ptr %error)
  call void @PyGILState_Release(i32 %state)
  br label %give_up
give_up:
  ret double 0x7FF8000000000000
}
