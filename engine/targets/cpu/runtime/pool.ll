; The worker pool. One thread runs a plan's launches in order; any thread may take their tasks.
;
; `tickets` counts a launch's unclaimed tasks. A thread claims one by decrementing it, and only then
; reads `launch`, which cannot change before that task is done. So a late or sleeping worker
; delays nothing. The fields lie on separate cache lines. `relax` is added for the processor at hand.

%Launch = type { ptr, ptr, i64 }  ; kernel, arguments, tasks
%Pool = type { i64, [15 x i64], i64, [15 x i64], ptr, i64 }  ; tickets, done, launch, running

define internal i1 @take_task(ptr %pool, ptr %scratch) nounwind {
  %seen = load atomic i64, ptr %pool monotonic, align 8
  %any = icmp sgt i64 %seen, 0
  br i1 %any, label %claim, label %none
claim:
  %ticket = atomicrmw sub ptr %pool, i64 1 acquire
  %won = icmp sgt i64 %ticket, 0
  br i1 %won, label %work, label %none
work:
  %launch.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %launch = load ptr, ptr %launch.at
  %fields = load %Launch, ptr %launch
  %kernel = extractvalue %Launch %fields, 0
  %arguments = extractvalue %Launch %fields, 1
  %tasks = extractvalue %Launch %fields, 2
  %number = sub i64 %tasks, %ticket
  %task = trunc i64 %number to i32
  call void %kernel(ptr %arguments, i32 %task, ptr %scratch)
  %done.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  atomicrmw add ptr %done.at, i64 1 release
  ret i1 true
none:
  ret i1 false
}

; Takes tasks while a plan is running, and returns after `patience` idle turns without one.
define void @serve(ptr %pool, ptr %scratch, i64 %patience) nounwind {
start:
  %running.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  br label %look
look:
  %idle = phi i64 [ 0, %start ], [ 0, %look ], [ %longer, %wait ]
  %worked = call i1 @take_task(ptr %pool, ptr %scratch)
  br i1 %worked, label %look, label %wait
wait:
  call void @relax()
  %running = load atomic i64, ptr %running.at monotonic, align 8
  %step = sub i64 1, %running
  %longer = add i64 %idle, %step
  %patient = icmp slt i64 %longer, %patience
  br i1 %patient, label %look, label %leave
leave:
  ret void
}

define void @run(ptr %pool, ptr %scratch, ptr %launches, i64 %count) nounwind {
start:
  %done.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %launch.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %running.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  store atomic i64 1, ptr %running.at monotonic, align 8
  br label %next
next:
  %position = phi i64 [ 0, %start ], [ %following, %alone ], [ %following, %wait ]
  %more = icmp slt i64 %position, %count
  br i1 %more, label %read, label %finish
read:
  %following = add i64 %position, 1
  %launch = getelementptr %Launch, ptr %launches, i64 %position
  %fields = load %Launch, ptr %launch
  %tasks = extractvalue %Launch %fields, 2
  %single = icmp eq i64 %tasks, 1
  br i1 %single, label %alone, label %publish
alone:
  %kernel = extractvalue %Launch %fields, 0
  %arguments = extractvalue %Launch %fields, 1
  call void %kernel(ptr %arguments, i32 0, ptr %scratch)
  br label %next
publish:
  store ptr %launch, ptr %launch.at
  store atomic i64 0, ptr %done.at monotonic, align 8
  store atomic i64 %tasks, ptr %pool release, align 8
  br label %help
help:
  %worked = call i1 @take_task(ptr %pool, ptr %scratch)
  br i1 %worked, label %help, label %wait
wait:
  call void @relax()
  %done = load atomic i64, ptr %done.at acquire, align 8
  %all = icmp eq i64 %done, %tasks
  br i1 %all, label %next, label %wait
finish:
  store atomic i64 0, ptr %running.at monotonic, align 8
  ret void
}
