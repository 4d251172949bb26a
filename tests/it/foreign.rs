//! Messages from other programs that AMQP allows, and that our client cannot parse.

use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::support::{events::*, services::Services, site::Site};

crate::on_backend!(services: a_message_whose_properties_are_not_utf8_is_kept);

/// Stands for bytes that are no UTF-8, which lapin cannot send either.
const PLACEHOLDER: u8 = b'~';

/// A channel on which each `~~~` leaves as three bytes of 0xFF.
async fn garbling_channel(site: &Site) -> lapin::Channel {
    let rabbit = &Services::shared().await.rabbit;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = rabbit.url_through(listener.local_addr().unwrap().port(), &site.name);
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = listener.accept().await.unwrap().0.into_split();
        let (mut from_server, mut to_server) =
            TcpStream::connect(("127.0.0.1", rabbit.port)).await.unwrap().into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
        let mut buffer = vec![0; 1 << 20];
        while let Ok(count @ 1..) = from_client.read(&mut buffer).await {
            while let Some(at) = memchr::memmem::find(&buffer[..count], &[PLACEHOLDER; 3]) {
                buffer[at..at + 3].fill(0xff);
            }
            to_server.write_all(&buffer[..count]).await.unwrap();
        }
    });
    let connection = lapin::Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    channel
}

async fn a_message_whose_properties_are_not_utf8_is_kept(site: Site) {
    use lapin::{
        BasicProperties,
        types::{AMQPValue, FieldTable},
    };
    const TRACE: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let (node, channel) = (site.node().await, garbling_channel(&site).await);
    let with_header = |name: &str, value: &str| {
        let mut headers = FieldTable::default();
        headers.insert(name.into(), AMQPValue::LongString(value.into()));
        BasicProperties::default().with_headers(headers)
    };
    let publish = async |key: &str, properties, body: Value| {
        let (body, options) = (body.to_string(), Default::default());
        let sent = channel.basic_publish(
            "events".into(),
            key.into(),
            options,
            body.as_bytes(),
            properties,
        );
        assert!(sent.await.unwrap().await.unwrap().is_ack());
    };
    let messages = [
        ("events.a", with_header("traceparent", TRACE).with_correlation_id("~~~".into())),
        ("events.a", BasicProperties::default().with_message_id("~~~".into())),
        ("events.a", BasicProperties::default().with_content_type("~~~".into())),
        ("events.a", with_header("~~~", "a name that is no text")),
        ("events.a", with_header("large", &"x".repeat(120_000))),
        ("events.~~~", BasicProperties::default()),
    ];
    let events = apps(messages.len());
    for ((key, properties), event) in messages.iter().zip(items(&events)) {
        publish(key, properties.clone(), event.clone()).await;
    }
    publish("events.a", messages[0].1.clone(), json!("no event")).await;

    let log = node.wait_for_log(messages.len()).await;
    assert_eq!(column(&log, "/raw/id"), column(items(&events), "/id"));
    assert_eq!(log[0]["processed"]["traceparent"], TRACE);
    assert_eq!(node.wait_for_letters(1).await[0]["body"], "no event");
    assert_eq!(node.store(app("ours")).await["seq"], messages.len() + 1);
}
