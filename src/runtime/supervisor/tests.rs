use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use tokio::time::sleep;

use super::*;

const DRAIN: Duration = Duration::from_secs(8);

fn supervisor() -> (Supervisor, Spawner, CancellationToken) {
    let shutdown = CancellationToken::new();
    let supervisor = Supervisor::new(shutdown.clone());
    let spawner = supervisor.spawner(Arc::default(), Arc::default());
    (supervisor, spawner, shutdown)
}

/// Starts a task that takes `millis` to finish once it is told to, and then adds its name.
fn spawn_slow(
    spawner: &Spawner,
    (phase, name, millis): (Phase, &'static str, u64),
    finished: &Arc<Mutex<Vec<&'static str>>>,
) -> TaskHandle {
    spawner.spawn_draining(phase, name, finished.clone(), move |finished, stop| async move {
        stop.cancelled().await;
        sleep(Duration::from_millis(millis)).await;
        finished.lock().push(name);
        Ok(())
    })
}

#[tokio::test(start_paused = true)]
async fn a_crash_loop_stops_the_process() {
    let ((supervisor, spawner, _), runs) = (supervisor(), Arc::new(AtomicU32::new(0)));
    spawner.spawn(Phase::Log, "faulty", runs.clone(), |runs| async move {
        panic!("run {}", runs.fetch_add(1, SeqCst))
    });
    assert!(supervisor.run(DRAIN).await.is_err());
    assert_eq!(runs.load(SeqCst), restart::MAX_DEATHS);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_no_crash() {
    let (supervisor, spawner, shutdown) = supervisor();
    let state = Arc::new((AtomicU32::new(0), shutdown));
    spawner.spawn(Phase::Log, "waiting", state, |state| async move {
        if state.0.fetch_add(1, SeqCst) == 100 {
            state.1.cancel();
        }
        Err(TaskError::Outage("away".into()))
    });
    assert!(supervisor.run(DRAIN).await.is_ok());
    assert_eq!(spawner.metrics.restarts("waiting").get(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_blocked_task_is_a_fault_and_a_fatal_error_stops_the_process() {
    let (supervisor, spawner, _) = supervisor();
    spawner.spawn(Phase::Log, "strict", spawner.health.clone(), |health| async move {
        Err(match health.faults().pop() {
            None => TaskError::Blocked("denied".into()),
            Some(fault) => TaskError::Fatal(fault.cause),
        })
    });
    assert_eq!(supervisor.run(DRAIN).await.unwrap_err().to_string(), "strict: denied");
}

#[tokio::test(start_paused = true)]
async fn phases_stop_in_order_and_a_straggler_is_left_behind() {
    let ((supervisor, spawner, shutdown), finished) = (supervisor(), Arc::default());
    let running = tokio::spawn(supervisor.run(DRAIN));
    sleep(Duration::from_secs(1)).await;
    spawn_slow(&spawner, (Phase::Log, "log", 1), &finished);
    spawn_slow(&spawner, (Phase::Consumers, "straggler", 99_000), &finished);
    spawn_slow(&spawner, (Phase::Intake, "intake", 3000), &finished);
    sleep(Duration::from_secs(1)).await;
    shutdown.cancel();
    running.await.unwrap().unwrap();
    spawn_slow(&spawner, (Phase::Log, "too late", 1), &finished).stop(DRAIN).await;
    assert_eq!(*finished.lock(), ["intake", "log"]);
}

#[tokio::test(start_paused = true)]
async fn a_task_can_be_stopped_alone_and_is_then_no_fault() {
    let ((_supervisor, spawner, shutdown), finished) = (supervisor(), Arc::default());
    let [quick, slow, _other] = [("quick", 1000), ("slow", 99_000), ("other", 1)]
        .map(|(name, millis)| spawn_slow(&spawner, (Phase::Followers, name, millis), &finished));
    let blocked = spawner.spawn(Phase::Followers, "blocked", Arc::new(()), |_| async {
        Err(TaskError::Blocked("denied".into()))
    });
    sleep(Duration::from_secs(1)).await;
    assert_eq!(spawner.health.faults().len(), 1);
    blocked.stop(DRAIN).await;
    assert!(spawner.health.faults().is_empty());

    quick.stop(DRAIN).await;
    slow.stop(DRAIN).await;
    sleep(Duration::from_secs(100)).await;
    assert_eq!(*finished.lock(), ["quick"]);
    assert!(!shutdown.is_cancelled());
}
