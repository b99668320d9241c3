; Lets Ctrl-C end a call in the middle of a parallel region. Python runs a signal's handler only on the calling thread.

define internal i1 @is_stopped(ptr %frame) nounwind {
  %python.at = getelementptr %Frame, ptr %frame, i64 0, i32 4
  %python = load ptr, ptr %python.at
  %flag.at = getelementptr %Python, ptr %python, i64 0, i32 4
  %flag = load atomic i64, ptr %flag.at monotonic, align 8
  %stopped = icmp ne i64 %flag, 0
  ret i1 %stopped
}

; Whether the call should end. About every 30 ms the calling thread, whose `listener` is null, runs a line of Python.
define internal i1 @listen(ptr %frame, ptr %listener) nounwind {
entry:
  %stopped = call i1 @is_stopped(ptr %frame)
  %worker = icmp ne ptr %listener, null
  %settled = or i1 %stopped, %worker
  br i1 %settled, label %answer, label %look
answer:
  ret i1 %stopped
look:
  %python.at = getelementptr %Frame, ptr %frame, i64 0, i32 4
  %python = load ptr, ptr %python.at
  %heard.at = getelementptr %Python, ptr %python, i64 0, i32 5
  %heard = load i64, ptr %heard.at
  %time = call i64 @now()
  %first = icmp eq i64 %heard, 0
  %since = sub i64 %time, %heard
  %late = icmp sgt i64 %since, 30000000
  br i1 %late, label %note, label %calm
note:
  store i64 %time, ptr %heard.at
  br i1 %first, label %calm, label %call
call:
  %fine = call i1 @call_python(ptr %python, i64 0, ptr null)  ; Callback 0 does nothing.
  br i1 %fine, label %calm, label %stop
stop:
  %flag.at = getelementptr %Python, ptr %python, i64 0, i32 4
  store atomic i64 1, ptr %flag.at monotonic, align 8
  ret i1 true
calm:
  ret i1 false
}
