//! Events of about 230 bytes, and a sender that takes little of the shared processor.

use std::cell::RefCell;

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::Instant,
};
use uuid::Uuid;

use crate::support::{client::Client, node::Node};

#[derive(Clone, Copy, PartialEq)]
pub enum Mix {
    /// Of the built-in types, with random ids.
    BuiltIn,
    /// The same, with time-ordered ids.
    Ordered,
    /// Of the declared type `deploy`, with random ids.
    Declared,
    /// Lines of 200 bytes as pino writes them, for `/logs`.
    Pino,
    /// The same records, for `/v1/logs`.
    Otlp,
    /// Of exactly 200 bytes, which end in some 25 random characters, with random ids.
    Plain,
    /// The same, with ids that are no UUIDs.
    OwnIds,
    /// With a text of about this many bytes, in words from a list of 5,000.
    Text(usize),
}

/// There are a thousand subjects, and one event in a hundred is critical, and so reaches a
/// subscriber. Their times are a millisecond apart.
pub fn event(mix: Mix, n: u64) -> (Uuid, String) {
    let id = if mix == Mix::Ordered { Uuid::now_v7() } else { Uuid::new_v4() };
    let (subject, source) = (n * 7919 % 1000, n % 8);
    if let Mix::Plain | Mix::OwnIds | Mix::Text(_) = mix {
        return (id, plain_event(mix, id, n));
    }
    let status = if n.is_multiple_of(100) { "failed" } else { "passed" };
    let (kind, payload) = match n % 5 {
        _ if mix == Mix::Declared => (
            "deploy",
            format!(
                r#"{{"service":"api","status":"{status}","seconds":{},"region":"eu-west"}},"subject":"api-{subject}""#,
                n % 300
            ),
        ),
        0 => (
            "pipeline",
            format!(
                r#"{{"pipelineId":"build-{subject}","step":"integration","status":"{status}","durationMs":{}}}"#,
                n % 90_000
            ),
        ),
        1 | 2 => (
            "sensor",
            format!(
                r#"{{"sensorId":"rack-probe-{subject}","metric":"temperature","value":{}.5,"unit":"celsius"}}"#,
                n % 60
            ),
        ),
        _ => (
            "app",
            format!(
                r#"{{"action":"cart.add","userId":"user-{subject}","meta":{{"item":{},"platform":"android"}}}}"#,
                n % 5000
            ),
        ),
    };
    (
        id,
        format!(
            r#"{{"id":"{id}","timestamp":"{}","source":"eu-west-host-{source}","type":"{kind}","payload":{payload}}}"#,
            time_of(n)
        ),
    )
}

fn plain_event(mix: Mix, id: Uuid, n: u64) -> String {
    let id = if mix == Mix::OwnIds { format!("evt_{}", id.simple()) } else { id.into() };
    let mut text = format!(
        r#"{{"id":"{id}","timestamp":"{}","source":"host-{}","type":"app","payload":{{"action":"cart.add","userId":"user-{}","ref":""#,
        time_of(n),
        n % 8,
        n * 7919 % 1000
    );
    if let Mix::Text(bytes) = mix {
        while text.len() < bytes {
            let mut word = fastrand::Rng::with_seed(fastrand::u64(..5000));
            text.extend((0..word.usize(2..10)).map(|_| word.lowercase()).chain([' ']));
        }
    } else {
        text.extend(std::iter::repeat_with(fastrand::alphanumeric).take(197 - text.len()));
    }
    text + r#""}}"#
}

fn otlp_request(numbers: std::ops::Range<u64>) -> Vec<u8> {
    let record = |n: u64| {
        format!(
            r#"{{"timeUnixNano":"{}","severityNumber":{},"body":{{"stringValue":"the request was completed"}},"attributes":[{{"key":"url","value":{{"stringValue":"/products/{:06}"}}}},{{"key":"ms","value":{{"intValue":"{}"}}}}]}}"#,
            time_of(n).as_nanosecond(),
            if n.is_multiple_of(100) { 17 } else { 9 },
            n % 5000,
            10 + n % 90
        )
    };
    let body = format!(
        r#"{{"resourceLogs":[{{"resource":{{"attributes":[{{"key":"service.name","value":{{"stringValue":"shop"}}}}]}},"scopeLogs":[{{"logRecords":[{}]}}]}}]}}"#,
        numbers.map(record).collect::<Vec<_>>().join(",")
    );
    request_to("/v1/logs", [body])
}

pub fn time_of(n: u64) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(1_767_225_600_000 + n as i64).unwrap()
}

/// One in a hundred is an error.
fn pino_line(n: u64) -> String {
    let (level, time) = (if n.is_multiple_of(100) { 50 } else { 30 }, time_of(n).as_millisecond());
    format!(
        r#"{{"level":{level},"time":{time},"pid":4711,"hostname":"eu-west-host-{}","req":{{"method":"GET","url":"/products/{:06}"}},"res":{{"statusCode":200}},"responseTime":{},"msg":"the request was completed"}}"#,
        n % 8,
        n % 5000,
        10 + n % 90
    )
}

pub fn request(events: impl IntoIterator<Item = String>) -> Vec<u8> {
    request_to("/events", events)
}

fn request_to(path: &str, events: impl IntoIterator<Item = String>) -> Vec<u8> {
    let content_type = if path == "/v1/logs" { "Content-Type: application/json\r\n" } else { "" };
    let body = events.into_iter().collect::<Vec<_>>().join("\n");
    format!(
        "POST {path} HTTP/1.1\r\nHost: localhost\r\n{content_type}Content-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .into()
}

/// The events numbered in `range`, `each` to a request.
pub fn requests(mix: Mix, range: std::ops::Range<u64>, each: u64) -> Vec<Vec<u8>> {
    range
        .step_by(each as usize)
        .map(|first| match mix {
            Mix::Pino => request_to("/logs", (first..first + each).map(pino_line)),
            Mix::Otlp => otlp_request(first..first + each),
            _ => request((first..first + each).map(|n| event(mix, n).1)),
        })
        .collect()
}

/// With a buffer for answers, and the prefix of its client's stream.
pub struct Connection(TcpStream, Vec<u8>, String);

impl Connection {
    pub async fn open(node: &Client) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", node.port)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream, Vec::with_capacity(1 << 15), node.prefix.clone())
    }

    pub async fn post(&mut self, request: &[u8]) {
        let Self(stream, answer, prefix) = self;
        let prefixed =
            (!prefix.is_empty()).then(|| [b"POST ", prefix.as_bytes(), &request[5..]].concat());
        stream.write_all(prefixed.as_deref().unwrap_or(request)).await.unwrap();
        answer.clear();
        // The answer is one JSON object, and holds no other.
        while !answer.ends_with(b"}") {
            assert!(stream.read_buf(answer).await.unwrap() > 0);
        }
        assert!(answer.starts_with(b"HTTP/1.1 20"), "{}", String::from_utf8_lossy(answer));
    }

    pub async fn post_for_no_content(&mut self, path: &str, body: &str) {
        let Self(stream, answer, _) = self;
        let length = body.len();
        let request = format!(
            "POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n{body}"
        );
        stream.write_all(request.as_bytes()).await.unwrap();
        answer.clear();
        while memchr::memmem::find(answer, b"\r\n\r\n").is_none() {
            assert!(stream.read_buf(answer).await.unwrap() > 0);
        }
        assert!(answer.starts_with(b"HTTP/1.1 204"), "{}", String::from_utf8_lossy(answer));
    }
}

/// Sends the requests as fast as they are answered, and returns the events per second from the
/// first POST until a feed client has every event and the relay has caught up.
pub async fn drive(
    nodes: &[impl AsRef<Client>],
    requests: &[Vec<u8>],
    events: u64,
    connections: usize,
) -> f64 {
    let nodes: Vec<&Client> = nodes.iter().map(AsRef::as_ref).collect();
    let mut feed = nodes[0].feed("").await;
    let head = feed.hello["head"].as_u64().unwrap();
    let mut connections =
        join_all(nodes.iter().cycle().take(connections).map(|node| Connection::open(node))).await;
    let (unsent, started) = (RefCell::new(requests.iter()), Instant::now());
    let next = || unsent.borrow_mut().next();
    let sending = join_all(connections.iter_mut().map(async |connection| {
        while let Some(request) = next() {
            connection.post(request).await;
        }
    }));
    tokio::join!(sending, feed.read_whole(head, head + events));
    nodes[0].wait_for_stat("/outboxLag", 0).await;
    events as f64 / started.elapsed().as_secs_f64()
}

/// Fills a node's log with the events numbered in `range`, and returns the rate.
pub async fn fill(node: &Node, range: std::ops::Range<u64>) -> f64 {
    let requests = requests(Mix::BuiltIn, range.clone(), 500);
    drive(std::slice::from_ref(node), &requests, range.end - range.start, 4).await
}

/// Sends single events at a steady rate, whether or not the last one is answered yet, as far as
/// 64 connections allow. Returns when each was due, by its number.
pub async fn steadily(node: &Client, rate: u64, count: u64) -> Vec<Instant> {
    let requests = requests(Mix::BuiltIn, 0..count, 1);
    let mut connections = join_all((0..64).map(|_| Connection::open(node))).await;
    let (started, sent) = (Instant::now(), RefCell::new(vec![Instant::now(); count as usize]));
    join_all(connections.iter_mut().enumerate().map(async |(first, connection)| {
        for (n, request) in requests.iter().enumerate().skip(first).step_by(64) {
            let due = started + std::time::Duration::from_secs_f64(n as f64 / rate as f64);
            // A timer is up to a millisecond late, which is no latency of the node's. Being held
            // up by the last answer is.
            let held_up = Instant::now() > due;
            tokio::time::sleep_until(due).await;
            sent.borrow_mut()[n] = if held_up { due } else { Instant::now() };
            connection.post(request).await;
        }
    }))
    .await;
    sent.into_inner()
}
