//! A WebSocket client of the feed.

use futures_util::StreamExt;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_tungstenite::{
    MaybeTlsStream, WebSocketStream,
    tungstenite::{self, Message, client::IntoClientRequest, protocol::WebSocketConfig},
};

use super::{
    DEADLINE,
    client::{Client, Headers},
};

pub struct Feed {
    pub socket: WebSocketStream<MaybeTlsStream<TcpStream>>,
    pub hello: Value,
}

/// How a feed ended: with a close code, or without.
pub type Ended = Option<u16>;

impl Client {
    pub async fn feed(&self, query: &str) -> Feed {
        self.try_feed(query, &[]).await.unwrap()
    }

    pub async fn try_feed(
        &self,
        query: &str,
        headers: Headers<'static>,
    ) -> Result<Feed, Box<tungstenite::Error>> {
        let mut request = format!("ws://127.0.0.1:{}{}/ws?{query}", self.port, self.prefix)
            .into_client_request()?;
        let key = self.key.as_ref().map(|key| format!("Bearer {key}"));
        for (name, value) in
            headers.iter().copied().chain(key.as_deref().map(|key| ("authorization", key)))
        {
            request.headers_mut().insert(name, value.parse().unwrap());
        }
        let config = WebSocketConfig::default().read_buffer_size(16 << 10);
        let (socket, _) =
            tokio_tungstenite::connect_async_with_config(request, Some(config), true).await?;
        let mut feed = Feed { socket, hello: Value::Null };
        let mut hello = feed.frame().await.map_err(|_| tungstenite::Error::ConnectionClosed)?;
        assert_eq!(hello["type"], "hello");
        feed.hello = hello["data"].take();
        Ok(feed)
    }
}

impl Feed {
    pub async fn text(&mut self) -> Result<tungstenite::Utf8Bytes, Ended> {
        loop {
            match self.socket.next().await {
                Some(Ok(Message::Text(text))) => return Ok(text),
                Some(Ok(Message::Close(frame))) => return Err(frame.map(|frame| frame.code.into())),
                Some(Ok(_)) => {}
                _ => return Err(None),
            }
        }
    }

    pub async fn frame(&mut self) -> Result<Value, Ended> {
        let text = tokio::time::timeout(DEADLINE, self.text()).await.expect("a frame")?;
        Ok(serde_json::from_str(&text).unwrap())
    }

    /// The next frame that is not `stats`.
    pub async fn news(&mut self) -> Result<Value, Ended> {
        let news = async {
            loop {
                let frame = self.frame().await?;
                if frame["type"] != "stats" {
                    return Ok(frame);
                }
            }
        };
        tokio::time::timeout(DEADLINE, news).await.expect("a frame other than stats")
    }

    /// The next entries, which no gap may come between.
    pub async fn entries(&mut self, count: usize) -> Vec<Value> {
        let mut entries = Vec::new();
        while entries.len() < count {
            let mut frame = self.news().await.unwrap();
            assert_eq!(frame["type"], "event", "{frame}");
            entries.push(frame["data"].take());
        }
        entries
    }

    /// The seq of the next entry, without parsing it.
    pub async fn seq(&mut self) -> Result<u64, Ended> {
        loop {
            let text = self.text().await?;
            match text.strip_prefix(r#"{"type":"event","data":{"seq":"#) {
                Some(rest) => return Ok(rest[..rest.find(',').unwrap()].parse().unwrap()),
                None => assert!(text.starts_with(r#"{"type":"stats""#), "{text}"),
            }
        }
    }

    /// Reads the seqs after `after` up to `through`, each of which must come once, in order.
    pub async fn read_whole(&mut self, after: u64, through: u64) {
        for wanted in after + 1..=through {
            assert_eq!(self.seq().await, Ok(wanted));
        }
    }
}
