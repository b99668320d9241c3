; A step that charges the time since the last such step to an account. survey.py puts one after each step of a program.

%Clock = type { i64, i64 }  ; the clock's id; its last reading, in nanoseconds
%Account = type { i64, i64 }  ; nanoseconds; visits

declare i32 @clock_gettime(i32, ptr)

define void @stamp(ptr %arguments, i64 %first, i64 %last, ptr %scratch) nounwind {
  %clock = load ptr, ptr %arguments
  %account.at = getelementptr ptr, ptr %arguments, i64 1
  %account = load ptr, ptr %account.at

  %timespec = alloca { i64, i64 }
  %wide_id = load i64, ptr %clock
  %id = trunc i64 %wide_id to i32
  call i32 @clock_gettime(i32 %id, ptr %timespec)
  %time = load { i64, i64 }, ptr %timespec
  %seconds = extractvalue { i64, i64 } %time, 0
  %fraction = extractvalue { i64, i64 } %time, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction

  %reading.at = getelementptr %Clock, ptr %clock, i64 0, i32 1
  %before = load i64, ptr %reading.at
  store i64 %now, ptr %reading.at
  %passed = sub i64 %now, %before
  %total = load i64, ptr %account
  %new_total = add i64 %total, %passed
  store i64 %new_total, ptr %account
  %visits.at = getelementptr %Account, ptr %account, i64 0, i32 1
  %visits = load i64, ptr %visits.at
  %new_visits = add i64 %visits, 1
  store i64 %new_visits, ptr %visits.at
  ret void
}
