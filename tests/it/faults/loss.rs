//! The loss of the whole data directory under load, again and again, with MinIO as the backup.

use std::{collections::HashSet, fs, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::{task::JoinSet, time::sleep};

use crate::{
    backup::log_id,
    bucket::hurry,
    support::{
        client::{Client, Reply},
        events::*,
        node::Node,
        process::Signal,
        proxy::Proxy,
        receiver::Receiver,
        services::Minio,
        site::{Site, alone},
        until,
    },
};

#[derive(Clone, Copy, Debug)]
enum Loss {
    AtAnyMoment,
    DuringAnUpload,
    DuringAnOutage,
    /// The node is killed once more soon after its next start, which may be within the restore.
    AndAgain,
}

/// Sends until the node is gone, and notes the ids that had a 2xx.
async fn send(node: Client, accepted: Arc<Mutex<Vec<Value>>>) {
    loop {
        let batch = apps(20);
        let request = node.request(reqwest::Method::POST, "/events").body(batch.to_string());
        match Reply::try_of(request).await {
            Ok(reply) if reply.status == 202 => {
                accepted.lock().extend(items(&batch).iter().map(|event| event["id"].clone()))
            }
            Ok(_) => {}
            Err(_) => return,
        }
        sleep(Duration::from_millis(20)).await;
    }
}

/// Follows the feed until it ends, and returns the ids in the order of their seqs.
async fn read(node: Client, log: String, mut seen: Vec<Value>) -> Vec<Value> {
    let mut feed = node.feed(&format!("log={log}&after={}", seen.len())).await;
    while let Ok(mut frame) = feed.news().await {
        if frame["type"] == "gap" {
            assert_eq!(frame["data"]["reason"], "restored");
            seen.truncate(frame["data"]["to"].as_u64().unwrap() as usize);
        } else {
            seen.push(frame["data"]["raw"]["id"].take());
            assert_eq!(frame["data"]["seq"], seen.len());
        }
    }
    seen
}

async fn survives(is_synchronous: bool, losses: &[Loss]) {
    let _alone = alone().await;
    let mut random = fastrand::Rng::with_seed(super::seed());
    let (minio, receiver, mut site) = (Minio::start().await, Receiver::start(), Site::embedded());
    let proxy = Proxy::to(minio.port).await;
    minio.attach(hurry(&mut site), "p", proxy.port);
    site.set("THROUGHLINE__BACKUP__SYNCHRONOUS", is_synchronous);
    let hook = format!(
        "handler = 'webhook', url = '{}', filter = {{}}, batch = 100",
        receiver.url("hook")
    );
    let mut node: Node = site.configure(&format!("subscribers.hook = {{ {hook} }}")).node().await;
    let (accepted, mut seen, mut log) =
        (Arc::<Mutex<Vec<_>>>::default(), Vec::new(), log_id(&node).await);

    for loss in losses {
        let client = node.with_key(None);
        let reader = tokio::spawn(read(client.clone(), log, seen));
        log = log_id(&node).await;
        let head = node.stats().await["head"].as_u64();
        let mut senders = JoinSet::new();
        (0..4).for_each(|_| drop(senders.spawn(send(client.clone(), accepted.clone()))));
        until("the backup to grow", async || {
            node.stats().await["backup"]["through"].as_u64() > head
        })
        .await;
        let backed_up = node.stats().await["backup"]["through"].as_u64().unwrap() as usize;
        match loss {
            Loss::DuringAnOutage => proxy.cut(),
            Loss::DuringAnUpload => {
                proxy.hold_next(b"/commits/");
                until("an upload", async || proxy.is_holding()).await;
            }
            Loss::AtAnyMoment | Loss::AndAgain => {}
        }
        sleep(Duration::from_millis(random.u64(200..1200))).await;
        node.end(Signal::KILL).await;
        proxy.restore();
        proxy.let_go();
        senders.join_all().await;
        seen = reader.await.unwrap();
        fs::remove_dir_all(site.path("data")).unwrap();
        node.respawn();
        if let Loss::AndAgain = loss {
            node.wait_for_logged("so the backup is restored", 1).await;
            node.end(Signal::KILL).await;
            node.respawn();
        }
        node.wait_until_ready().await;

        let restored = column(&node.log().await, "/raw/id");
        let (restored, shared) = (items(&restored), items(&restored).len().min(seen.len()));
        assert!(restored.len() >= backed_up, "{loss:?}: the backup said {backed_up}");
        assert!(
            restored[..shared] == seen[..shared],
            "{loss:?}: the log is no prefix of what it was"
        );
        let survivors: HashSet<_> = restored.iter().collect();
        assert_eq!(survivors.len(), restored.len());
        let lost = accepted.lock().iter().filter(|id| !survivors.contains(id)).count();
        assert!(!is_synchronous || lost == 0, "{loss:?}: {lost} accepted events are lost");
        until("every surviving fact at the webhook", async || {
            let calls = receiver.calls("hook");
            let delivered: HashSet<_> =
                calls.iter().flat_map(|call| call.facts()).map(|fact| &fact["id"]).collect();
            survivors.is_subset(&delivered)
        })
        .await;
    }
}

const EACH: [Loss; 4] =
    [Loss::AndAgain, Loss::AtAnyMoment, Loss::DuringAnUpload, Loss::DuringAnOutage];

#[tokio::test(flavor = "multi_thread")]
async fn a_restored_log_is_a_prefix_and_readers_are_told() {
    survives(false, &EACH).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_a_synchronous_backup_nothing_that_had_a_2xx_is_lost() {
    survives(true, &EACH).await;
}
