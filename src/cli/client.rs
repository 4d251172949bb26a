//! Talking to a running node.

use std::time::Duration;

use reqwest::{Method, RequestBuilder, StatusCode, header};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep};
use url::Url;

use super::{Failure, output::printable};
use crate::{
    event::Violation,
    runtime::outage::{exponential_backoff, root_cause},
};

/// How long a sender keeps retrying while the node is unavailable or overloaded.
const SEND_TIMEOUT: Duration = Duration::from_mins(10);

#[derive(clap::Args)]
pub(super) struct Remote {
    /// The node to talk to [default: http://127.0.0.1:$PORT]
    #[arg(long, global = true, env = "THROUGHLINE_URL")]
    url: Option<Url>,
    /// A key, where the node has any
    #[arg(long, global = true, env = "API_KEY", hide_env_values = true)]
    key: Option<String>,
    /// The stream to work on [default: main]
    #[arg(long, global = true, value_name = "NAME")]
    pub stream: Option<String>,
}

impl Remote {
    pub fn connect(self) -> Result<Client, Failure> {
        self.connect_with_timeout(Duration::from_secs(60))
    }

    pub fn connect_with_timeout(self, read_timeout: Duration) -> Result<Client, Failure> {
        let port = ["THROUGHLINE__HTTP__PORT", "PORT"]
            .iter()
            .find_map(|name| std::env::var(name).ok()?.parse().ok());
        let local = format!("http://127.0.0.1:{}", port.unwrap_or(3000_u16));
        let http = crate::http::build_client(|| {
            let http = reqwest::Client::builder()
                .connect_timeout(Duration::from_secs(5))
                .read_timeout(read_timeout);
            if self.url.is_none() { http.no_proxy() } else { http }
        })?;
        let mut base = self.url.map_or_else(|| local.parse(), Ok).map_err(Failure::new)?;
        if !matches!(base.scheme(), "http" | "https") {
            return Err(Failure::new("--url must begin with http:// or https://"));
        }
        if let (Some(stream), Ok(mut segments)) = (&self.stream, base.path_segments_mut()) {
            segments.pop_if_empty().extend(["streams", stream]);
        }
        Ok(Client { http, base, key: self.key.filter(|key| !key.is_empty()), reached: false })
    }
}

pub(super) struct Client {
    http: reqwest::Client,
    base: Url,
    key: Option<String>,
    /// Until the node has answered once, a failure to connect is more likely a wrong address.
    reached: bool,
}

/// The body of a node's error response.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ProblemBody {
    pub detail: String,
    pub errors: Vec<Violation>,
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let at = error.url().map(|url| url.origin().ascii_serialization()).unwrap_or_default();
        Self::new(format!("no answer from {at}: {}", root_cause(&error)))
    }
}

pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(body)
        .map_err(|e| Failure::new(format!("the answer is not Throughline's: {e}")))
}

pub(super) fn refusal(status: StatusCode, body: &[u8]) -> Failure {
    let hint = if status == StatusCode::UNAUTHORIZED { ". Pass --key, or set API_KEY" } else { "" };
    Failure::new(format!(
        "{status}: {}{hint}",
        printable(&parse::<ProblemBody>(body).unwrap_or_default().detail)
    ))
}

pub(super) fn with_json(request: RequestBuilder, body: &serde_json::Value) -> RequestBuilder {
    request.header(header::CONTENT_TYPE, "application/json").body(body.to_string())
}

/// Returns the body of a 2xx response. Any other status is a failure.
pub(super) async fn fetch(request: RequestBuilder) -> Result<bytes::Bytes, Failure> {
    let response = request.send().await?;
    let (status, body) = (response.status(), response.bytes().await?);
    if status.is_success() { Ok(body) } else { Err(refusal(status, &body)) }
}

impl Client {
    pub fn request(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, String)],
    ) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        self.key.iter().fold(self.http.request(method, url), RequestBuilder::bearer_auth)
    }

    pub async fn check_ready(&self) -> Result<(), Failure> {
        fetch(self.request(Method::GET, &["readyz"], &[])).await.map(drop)
    }

    /// Posts events, retrying until the response is not retryable. Every attempt carries the same
    /// Idempotency-Key, so retries create no duplicates.
    pub async fn post_events(
        &mut self,
        body: String,
        mut on_retry: impl FnMut(&str),
    ) -> Result<(StatusCode, bytes::Bytes), Failure> {
        let (key, body) = (uuid::Uuid::new_v4().to_string(), bytes::Bytes::from(body));
        let (deadline, mut delays) = (
            Instant::now() + SEND_TIMEOUT,
            exponential_backoff(Duration::from_millis(250), Duration::from_secs(5)),
        );
        loop {
            let request = self
                .request(Method::POST, &["events"], &[])
                .header(header::CONTENT_TYPE, "application/json");
            let answer = async {
                let response =
                    request.header("idempotency-key", &key).body(body.clone()).send().await?;
                let retry_after = response
                    .headers()
                    .get(header::RETRY_AFTER)
                    .and_then(|value| value.to_str().ok()?.parse().ok());
                Ok::<_, reqwest::Error>((
                    response.status(),
                    retry_after.map(Duration::from_secs),
                    response.bytes().await?,
                ))
            };
            let (failure, retry_after) = match answer.await {
                Err(error) if !self.reached && (error.is_connect() || error.is_builder()) => {
                    return Err(error.into());
                }
                Err(error) => (error.into(), None),
                Ok((status, retry_after, body)) => {
                    self.reached = true;
                    // Our own 429 has no Retry-After if the batch is more than the key's rate ever allows.
                    let is_hopeless = status == StatusCode::TOO_MANY_REQUESTS
                        && retry_after.is_none()
                        && parse::<ProblemBody>(&body)
                            .is_ok_and(|problem| !problem.detail.is_empty());
                    if is_hopeless
                        || !(status.is_server_error() || matches!(status.as_u16(), 408 | 429))
                    {
                        return Ok((status, body));
                    }
                    (refusal(status, &body), retry_after)
                }
            };
            if Instant::now() > deadline {
                return Err(failure);
            }
            on_retry(&format!("waiting: {failure}"));
            sleep(retry_after.or(delays.next()).unwrap_or_default().min(Duration::from_secs(60)))
                .await;
        }
    }
}
