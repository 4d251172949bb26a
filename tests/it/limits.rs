//! Past a limit there is a clear refusal, and memory stays bounded.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    inputs::gzip,
    support::{events::*, site::Site},
};

crate::on_backend!(embedded:
    each_limit_is_a_413_that_names_it,
    an_oversize_body_is_refused_before_it_is_sent,
    a_sender_that_trickles_is_refused_and_holds_nobody_up,
    many_bombs_at_once_stay_within_the_budget,
    a_small_request_cannot_expand_without_bound,
);
crate::on_both_backends!(an_event_at_the_limits_is_stored_and_one_past_them_is_parked);

fn sized(bytes: usize) -> Value {
    let empty = with(without(app("a"), "id"), "padding", "");
    with(empty.clone(), "padding", "x".repeat(bytes - empty.to_string().len()))
}

fn nested(levels: usize) -> String {
    format!(
        r#"{{"source":"s","type":"log","payload":{{"body":{}0{}}}}}"#,
        "[".repeat(levels - 2),
        "]".repeat(levels - 2)
    )
}

async fn each_limit_is_a_413_that_names_it(site: Site) {
    let node = site.node().await;
    node.post("/events", sized((1 << 20) + 1)).await.problem(413, "limits.event_bytes");
    node.post("/events", nested(65)).await.problem(413, "64 levels");
    node.post("/events", nested(1_000_000)).await.problem(413, "limits.depth");
    node.post("/events", format!("{}{}", app("a"), "{}".repeat(100_000)))
        .await
        .problem(413, "100000 events");
    node.put("/records/order/1", json!({ "quantity": 1, "note": "x".repeat(1 << 20) }))
        .await
        .problem(413, "limits.event_bytes");
    assert_eq!(node.store(app("a")).await["seq"], 1);
}

async fn an_event_at_the_limits_is_stored_and_one_past_them_is_parked(site: Site) {
    let node = site.node().await;
    let batch = format!("{}{}{}{}", sized(1 << 20), sized((1 << 20) + 1), nested(64), nested(65));
    assert_eq!(node.store(batch).await["seqs"], json!([1, null, 2, null]));
    assert_eq!(node.wait_for_letters(2).await[0]["body"], sized((1 << 20) + 1));
}

async fn begin_post(port: u16, length: usize) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let head =
        format!("POST /events HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n");
    stream.write_all(head.as_bytes()).await.unwrap();
    stream
}

async fn status(stream: &mut (impl AsyncReadExt + Unpin)) -> String {
    let mut start = [0; 12];
    stream.read_exact(&mut start).await.unwrap();
    String::from_utf8_lossy(&start[9..]).into()
}

async fn an_oversize_body_is_refused_before_it_is_sent(site: Site) {
    let node = site.node().await;
    assert_eq!(status(&mut begin_post(node.port, (32 << 20) + 1).await).await, "413");
}

async fn a_sender_that_trickles_is_refused_and_holds_nobody_up(mut site: Site) {
    let node = site.configure("limits.body_timeout = '2s'").node().await;
    let tricklers = join_all((0..2).map(async |_| {
        let (mut from, mut to) = begin_post(node.port, 30 << 20).await.into_split();
        let trickle = async {
            while to.write_all(b" ").await.is_ok() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            std::future::pending().await
        };
        tokio::select! { status = status(&mut from) => status, () = trickle => unreachable!() }
    }));
    let (statuses, stored) = tokio::join!(tricklers, node.store(app("a")));
    assert_eq!((json!(statuses), &stored["seq"]), (json!(["408", "408"]), &json!(1)));
}

async fn many_bombs_at_once_stay_within_the_budget(site: Site) {
    let node = site.node().await;
    let spaces = vec![b' '; 8 << 20];
    // Each would be 1 GiB.
    let bombs = [
        ("gzip", gzip(&spaces).repeat(128)),
        ("zstd", zstd::encode_all(&*spaces, 1).unwrap().repeat(128)),
    ];
    let replies = join_all(bombs.iter().cycle().take(24).map(async |(encoding, bomb)| {
        node.post_with("/events", &[("content-encoding", encoding)], bomb.clone()).await
    }));
    let (replies, stored) = tokio::join!(replies, node.store(app("a")));
    assert_eq!(stored["seq"], 1);
    // One that finds no room in time is told to come back.
    assert!(replies.iter().all(|reply| [413, 503].contains(&reply.status)));
    replies
        .into_iter()
        .find(|reply| reply.status == 413)
        .unwrap()
        .problem(413, "limits.request_bytes");
    assert!(node.process.memory("VmHWM") < 400.0);
}

async fn a_small_request_cannot_expand_without_bound(site: Site) {
    let node = site.node().await;
    // Each record is given its resource, which would make 50 GB.
    let resource =
        json!({ "attributes": [{ "key": "k", "value": { "stringValue": "x".repeat(500_000) } }] });
    let request = json!({ "resourceLogs": [{ "resource": resource, "scopeLogs": [{ "logRecords": vec![json!({}); 100_000] }] }] });
    assert!(
        node.post("/v1/logs", request).await.expect(413)["message"]
            .as_str()
            .unwrap()
            .contains("limits.request_bytes")
    );
    assert!(node.process.memory("VmHWM") < 400.0);
}
