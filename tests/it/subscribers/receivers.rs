//! Receivers that are untidy about HTTP, or want something other than JSON.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::Barrier,
};

use super::add_webhook;
use crate::support::{
    client::Client,
    events::*,
    receiver::{Answer, Receiver},
    site::Site,
};

crate::on_backend!(embedded:
    a_success_with_untidy_headers_is_a_success,
    a_request_on_a_connection_that_was_dropped_is_sent_again_at_once,
    a_string_is_sent_bare_unless_the_content_type_is_json,
    a_retry_after_with_a_fraction_is_rounded_up,
);

async fn read_request(stream: &mut BufReader<TcpStream>) {
    let (mut line, mut length) = (String::new(), 0);
    while stream.read_line(&mut line).await.unwrap_or(0) > 2 {
        length = line.strip_prefix("content-length:").map_or(length, |n| n.trim().parse().unwrap());
        line.clear();
    }
    let _ = stream.read_exact(&mut vec![0; length]).await;
}

/// Starts a receiver that answers the first request of each connection with `headers`, and hangs up
/// on the second. Its first `together` requests are answered only once all of them have come.
async fn answer_once_for_each_connection(headers: String, together: usize) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, barrier) =
        (format!("http://{}/", listener.local_addr().unwrap()), Arc::new(Barrier::new(together)));
    tokio::spawn(async move {
        for number in 0..usize::MAX {
            let mut stream = BufReader::new(listener.accept().await.unwrap().0);
            let (answer, barrier) =
                (format!("HTTP/1.1 200 OK\r\n{headers}content-length: 0\r\n\r\n"), barrier.clone());
            tokio::spawn(async move {
                read_request(&mut stream).await;
                if number < together {
                    barrier.wait().await;
                }
                stream.write_all(answer.as_bytes()).await.unwrap();
                read_request(&mut stream).await;
            });
        }
    });
    url
}

async fn add(node: &Client, name: &str, url: String) {
    let settings =
        json!({ "handler": "webhook", "url": url, "filter": {}, "ordered": false, "after": 0 });
    node.put(&format!("/subscribers/{name}"), settings).await.expect(201);
}

async fn last_error_at(node: &Client, name: &str, cursor: u64) -> Value {
    let stats = node.wait_for_stat(&format!("/subscribers/{name}/cursor"), cursor).await;
    stats["subscribers"][name]["lastError"].clone()
}

async fn a_success_with_untidy_headers_is_a_success(site: Site) {
    let node = site.node().await;
    node.store(apps(1)).await;
    let many: String = (0..110).map(|number| format!("x-{number}: 1\r\n")).collect();
    let untidy = ["x-a: 1\r\n  folded\r\n", " x-a: 1\r\n", "x-a : 1\r\n", &many];
    for (number, headers) in untidy.into_iter().enumerate() {
        let name = format!("w{number}");
        add(&node, &name, answer_once_for_each_connection(headers.into(), 1).await).await;
        assert_eq!(last_error_at(&node, &name, 1).await, Value::Null);
    }
}

async fn a_request_on_a_connection_that_was_dropped_is_sent_again_at_once(site: Site) {
    let node = site.node().await;
    node.store(apps(16)).await;
    add(&node, "a", answer_once_for_each_connection(String::new(), 16).await).await;
    last_error_at(&node, "a", 16).await;
    node.store(apps(1)).await;
    assert_eq!(last_error_at(&node, "a", 17).await, Value::Null);
}

async fn a_string_is_sent_bare_unless_the_content_type_is_json(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    node.store(app("say \"hi\"")).await;
    for (name, content_type, sent) in
        [("text", "text/plain", r#"say "hi""#), ("json", "application/ld+JSON", r#""say \"hi\"""#)]
    {
        let settings = json!({ "after": 0, "body": "fact.payload.action", "headers": { "Content-Type": content_type } });
        add_webhook(&node, &receiver, name, settings).await;
        let call = receiver.wait_for_calls(name, 1).await.remove(0);
        assert_eq!([call.header("content-type"), &call.body], [content_type, sent]);
    }
}

async fn a_retry_after_with_a_fraction_is_rounded_up(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    receiver.answer(|_| Answer { header: Some(("retry-after", "1.1".into())), ..429.into() });
    add_webhook(&node, &receiver, "a", json!({})).await;
    node.store(apps(1)).await;
    let calls = receiver.wait_for_calls("a", 2).await;
    assert!(calls[1].at - calls[0].at >= Duration::from_secs(2));
}
