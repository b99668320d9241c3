; The thread pool. One job runs at a time, and the thread that posts it works on it too, so a job finishes even if no
; worker ever turns up.

; void work(ptr argument, i64 thread); its argument; the threads that it may use; the poster's floating-point mode
%Job = type { ptr, ptr, i64, i64 }
; Where one worker sleeps: a mutex; a condition; whether it is asleep. A job wakes only the workers that it may use.
%Bed = type { [128 x i8], [128 x i8], i64, [120 x i8] }

; The gate is `number of the job << 32 | open << 31 | workers inside`. A worker may read the job only while inside.
@gate = internal global i64 0, align 128
@wanted = internal global i64 0  ; the threads of the latest job, which a worker may read from outside
@job = internal global %Job zeroinitializer, align 128
@taken = internal global i64 0, align 128
@workers = internal global i64 0
@beds = internal global [1024 x %Bed] zeroinitializer, align 128
@clock = internal global i32 0
@spin_nanoseconds = internal global i64 0

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)

; Makes an empty pool: at the start, and in a forked child, which has none of the parent's threads.
define void @pool_reset(i32 %clock, i64 %spin_nanoseconds) nounwind {
  store i64 0, ptr @gate
  store i64 0, ptr @taken
  store i64 0, ptr @workers
  store i32 %clock, ptr @clock
  store i64 %spin_nanoseconds, ptr @spin_nanoseconds
  ret void
}

; Whether the pool was free. If so, the caller must go on to @pool_run.
define internal i1 @pool_take() nounwind {
  %was = atomicrmw xchg ptr @taken, i64 1 acquire
  %free = icmp eq i64 %was, 0
  ret i1 %free
}

; Calls `work` as thread 0, and as each other thread that arrives before that call returns. Then frees the pool.
; Its argument is a %Frame, through which thread 0 listens for signals while it waits for the others.
define internal void @pool_run(ptr %work, ptr %argument, i64 %threads) nounwind {
entry:
  call void @hire(i64 %threads)
  %with_work = insertvalue %Job poison, ptr %work, 0
  %with_argument = insertvalue %Job %with_work, ptr %argument, 1
  %with_threads = insertvalue %Job %with_argument, i64 %threads, 2
  %mode = call i64 @float_mode()
  %job = insertvalue %Job %with_threads, i64 %mode, 3
  store %Job %job, ptr @job
  store atomic i64 %threads, ptr @wanted monotonic, align 8
  atomicrmw add ptr @gate, i64 u0x180000000 seq_cst  ; the next number, and open
  call void @wake_two(i64 0, i64 %threads)
  call void %work(ptr %argument, i64 0)
  atomicrmw sub ptr @gate, i64 u0x80000000 seq_cst
  br label %drain
drain:
  %turn = phi i64 [1, %entry], [%next_turn, %wait], [%next_turn, %listen]
  %gate = load atomic i64, ptr @gate acquire, align 8
  %inside = trunc i64 %gate to i32
  %empty = icmp eq i32 %inside, 0
  br i1 %empty, label %done, label %wait
wait:
  %yielded = call i1 @back_off(i64 %turn)
  %next_turn = add i64 %turn, 1
  br i1 %yielded, label %listen, label %drain
listen:
  call i1 @listen(ptr %argument, ptr null)
  br label %drain
done:
  store atomic i64 0, ptr @taken release, align 8
  ret void
}

; Starts workers until there are `threads - 1`, or the system refuses one.
define internal void @hire(i64 %threads) nounwind {
entry:
  %handle = alloca ptr
  br label %check
check:
  %workers = load i64, ptr @workers
  %thread = add i64 %workers, 1
  %short = icmp slt i64 %thread, %threads
  br i1 %short, label %start, label %done
start:
  %mutex = getelementptr %Bed, ptr @beds, i64 %thread, i32 0
  %condition = getelementptr %Bed, ptr @beds, i64 %thread, i32 1
  %asleep = getelementptr %Bed, ptr @beds, i64 %thread, i32 2
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  store i64 0, ptr %asleep
  %number = inttoptr i64 %thread to ptr
  %status = call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %number)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %count, label %done
count:
  %id = load ptr, ptr %handle
  call i32 @pthread_detach(ptr %id)
  store i64 %thread, ptr @workers
  br label %check
done:
  ret void
}

define internal ptr @worker(ptr %number) nounwind {
entry:
  %thread = ptrtoint ptr %number to i64
  br label %idle
idle:
  %seen = phi i64 [0, %entry], [%current, %knock], [%current, %leave]
  call void @await_job(i64 %seen, i64 %thread)
  br label %knock
knock:
  %gate = load atomic i64, ptr @gate monotonic, align 8
  %current = lshr i64 %gate, 32
  %open_bit = and i64 %gate, u0x80000000
  %closed = icmp eq i64 %open_bit, 0
  br i1 %closed, label %idle, label %enter
enter:
  %one_more = add i64 %gate, 1
  %attempt = cmpxchg ptr @gate, i64 %gate, i64 %one_more acquire monotonic
  %entered = extractvalue { i64, i1 } %attempt, 1
  br i1 %entered, label %inside, label %knock
inside:
  %job = load %Job, ptr @job
  %threads = extractvalue %Job %job, 2
  %wanted = icmp slt i64 %thread, %threads
  br i1 %wanted, label %take_part, label %leave
take_part:
  call void @wake_two(i64 %thread, i64 %threads)
  %mode = extractvalue %Job %job, 3
  call void @set_float_mode(i64 %mode)  ; A result must not depend on which thread computes it.
  %work = extractvalue %Job %job, 0
  %argument = extractvalue %Job %job, 1
  call void %work(ptr %argument, i64 %thread)
  br label %leave
leave:
  atomicrmw sub ptr @gate, i64 1 release
  br label %idle
}

; Each thread of a job wakes two more, so that none makes many system calls.
define internal void @wake_two(i64 %thread, i64 %threads) nounwind {
  %twice = shl i64 %thread, 1
  %first = add i64 %twice, 1
  %second = add i64 %twice, 2
  call void @wake(i64 %first, i64 %threads)
  call void @wake(i64 %second, i64 %threads)
  ret void
}

define internal void @wake(i64 %thread, i64 %threads) nounwind {
entry:
  %workers = load i64, ptr @workers
  %hired = icmp sle i64 %thread, %workers
  %wanted = icmp slt i64 %thread, %threads
  %needed = and i1 %hired, %wanted
  br i1 %needed, label %look, label %done
look:
  %asleep.at = getelementptr %Bed, ptr @beds, i64 %thread, i32 2
  %asleep = load atomic i64, ptr %asleep.at seq_cst, align 8
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %done, label %rouse
rouse:
  ; Passing through the mutex ensures that the sleeper has reached its wait.
  %mutex = getelementptr %Bed, ptr @beds, i64 %thread, i32 0
  %condition = getelementptr %Bed, ptr @beds, i64 %thread, i32 1
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %done
done:
  ret void
}

; Returns once a job other than number `seen` has been posted that may use this thread. Spins first, and then sleeps.
define internal void @await_job(i64 %seen, i64 %thread) nounwind {
entry:
  %mutex = getelementptr %Bed, ptr @beds, i64 %thread, i32 0
  %condition = getelementptr %Bed, ptr @beds, i64 %thread, i32 1
  %asleep = getelementptr %Bed, ptr @beds, i64 %thread, i32 2
  %start = call i64 @now()
  br label %spin
spin:
  %turn = phi i64 [1, %entry], [%next_turn, %wait], [%next_turn, %check_time]
  %posted = call i1 @posted_since(i64 %seen, i64 %thread)
  br i1 %posted, label %done, label %wait
wait:
  %next_turn = add i64 %turn, 1
  %yielded = call i1 @back_off(i64 %turn)
  br i1 %yielded, label %check_time, label %spin
check_time:
  %time = call i64 @now()
  %spent = sub i64 %time, %start
  %limit = load i64, ptr @spin_nanoseconds
  %patient = icmp ult i64 %spent, %limit
  br i1 %patient, label %spin, label %lie_down
lie_down:
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 1, ptr %asleep seq_cst, align 8
  br label %doze
doze:
  %roused = call i1 @posted_since(i64 %seen, i64 %thread)
  br i1 %roused, label %get_up, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %doze
get_up:
  store atomic i64 0, ptr %asleep seq_cst, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %done
done:
  ret void
}

define internal i1 @posted_since(i64 %seen, i64 %thread) nounwind {
  %gate = load atomic i64, ptr @gate seq_cst, align 8
  %current = lshr i64 %gate, 32
  %new = icmp ne i64 %current, %seen
  %threads = load atomic i64, ptr @wanted monotonic, align 8
  %wanted = icmp slt i64 %thread, %threads
  %posted = and i1 %new, %wanted
  ret i1 %posted
}

; One turn of a spin. Now and then it offers the core, which the awaited thread may need, and says that it did.
define internal i1 @back_off(i64 %turn) nounwind {
  %phase = and i64 %turn, 255
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %offer, label %stay
offer:
  call i32 @sched_yield()
  ret i1 true
stay:
  call void @relax()
  ret i1 false
}

define internal i64 @now() nounwind {
  %timespec = alloca { i64, i64 }
  %clock = load i32, ptr @clock
  call i32 @clock_gettime(i32 %clock, ptr %timespec)
  %time = load { i64, i64 }, ptr %timespec
  %seconds = extractvalue { i64, i64 } %time, 0
  %fraction = extractvalue { i64, i64 } %time, 1
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}
