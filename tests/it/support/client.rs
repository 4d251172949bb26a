//! HTTP, as a user's program speaks it.

use reqwest::{Method, RequestBuilder, header::HeaderMap};
use serde_json::Value;

use super::{DEADLINE, eventually};

pub fn http() -> reqwest::Client {
    // With no roots to load, a client is cheap to make.
    reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(DEADLINE).build().unwrap()
}

#[derive(Clone)]
pub struct Client {
    pub port: u16,
    pub key: Option<String>,
    /// Comes before every path.
    pub prefix: String,
    http: reqwest::Client,
}

impl AsRef<Self> for Client {
    fn as_ref(&self) -> &Self {
        self
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub bytes: bytes::Bytes,
    /// Null if the body is not JSON.
    pub json: Value,
}

impl Reply {
    pub async fn try_of(request: RequestBuilder) -> reqwest::Result<Self> {
        let response = request.send().await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let bytes = response.bytes().await?;
        Ok(Self {
            status,
            headers,
            json: serde_json::from_slice(&bytes).unwrap_or_default(),
            bytes,
        })
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.bytes).unwrap()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", String::from_utf8_lossy(&self.bytes));
        self.json
    }

    /// Asserts a problem response whose detail says `words`.
    #[track_caller]
    pub fn problem(self, status: u16, words: &str) -> Value {
        let content_type = self.header("content-type").to_owned();
        let problem = self.expect(status);
        assert_eq!(
            (&*content_type, &problem["status"]),
            ("application/problem+json", &status.into())
        );
        assert!(
            problem["detail"].as_str().unwrap().contains(words),
            "{words:?} is not in {problem}"
        );
        problem
    }
}

pub type Headers<'a> = &'a [(&'a str, &'a str)];

impl Client {
    pub fn new(port: u16, key: Option<String>) -> Self {
        Self { port, key, prefix: String::new(), http: http() }
    }

    pub fn with_key(&self, key: Option<&str>) -> Self {
        Self { key: key.map(Into::into), ..self.clone() }
    }

    pub fn stream(&self, name: &str) -> Self {
        Self { prefix: format!("/streams/{name}"), ..self.clone() }
    }

    /// Makes a key, and returns a client that has it, and the path that revokes it.
    pub async fn new_key(&self, settings: Value) -> (Self, String) {
        let made = self.post("/keys", settings).await.expect(201);
        (self.with_key(made["key"].as_str()), format!("/keys/{}", made["id"].as_str().unwrap()))
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{}{path}", self.port, self.prefix)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.key.iter().fold(self.http.request(method, self.url(path)), RequestBuilder::bearer_auth)
    }

    pub async fn call(
        &self,
        method: Method,
        path: &str,
        headers: Headers<'_>,
        body: impl Into<reqwest::Body>,
    ) -> Reply {
        let request = headers.iter().fold(self.request(method, path), |request, (name, value)| {
            request.header(*name, value.as_bytes())
        });
        Reply::try_of(request.body(body)).await.unwrap()
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::try_of(self.request(Method::GET, path)).await.unwrap()
    }

    pub async fn post(&self, path: &str, body: impl ToString) -> Reply {
        self.call(Method::POST, path, &[], body.to_string()).await
    }

    pub async fn post_with(
        &self,
        path: &str,
        headers: Headers<'_>,
        body: impl Into<reqwest::Body>,
    ) -> Reply {
        self.call(Method::POST, path, headers, body).await
    }

    pub async fn put(&self, path: &str, body: impl ToString) -> Reply {
        self.call(Method::PUT, path, &[], body.to_string()).await
    }

    pub async fn patch(&self, path: &str, body: impl ToString) -> Reply {
        self.call(Method::PATCH, path, &[], body.to_string()).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        self.call(Method::DELETE, path, &[], "").await
    }

    pub async fn is_ready(&self) -> bool {
        Reply::try_of(self.request(Method::GET, "/readyz"))
            .await
            .is_ok_and(|reply| reply.status == 200)
    }

    /// Waits until `/readyz`, `/stats` and `/metrics` all say that `component` is down, and why.
    pub async fn wait_until_down(&self, component: &str, cause: &str) {
        super::until(&format!("{component} to be down for {cause:?}"), async || {
            let is_it = |fault: &Value| {
                fault["component"] == component && fault["cause"].as_str().unwrap().contains(cause)
            };
            let ready = self.get("/readyz").await;
            ready.status == 503
                && ready.text().contains(component)
                && self.stats().await["faults"].as_array().unwrap().iter().any(is_it)
                && self.metric("throughline_ready").await == Some(0.0)
                && self.metric(&format!("throughline_{component}_up")).await != Some(1.0)
        })
        .await;
    }

    /// Posts events, and waits until they are stored.
    pub async fn store(&self, events: impl ToString) -> Value {
        self.post("/events?wait=true", events).await.expect(200)
    }

    /// Every item of a paged route, whose query ends with a cursor parameter's name.
    pub async fn pages(&self, path: &str, first_cursor: &str) -> Vec<Value> {
        let (mut items, mut cursor) = (Vec::new(), first_cursor.to_owned());
        loop {
            let mut page = self.get(&format!("{path}={cursor}")).await.expect(200);
            items.append(page["data"].as_array_mut().unwrap());
            cursor = match &page["next"] {
                Value::Null => return items,
                Value::String(next) => {
                    url::form_urlencoded::byte_serialize(next.as_bytes()).collect()
                }
                next => next.to_string(),
            };
        }
    }

    pub async fn log(&self) -> Vec<Value> {
        self.pages("/events?limit=1000&after", "0").await
    }

    pub async fn stats(&self) -> Value {
        self.get("/stats").await.expect(200)
    }

    /// Waits until the figure at `pointer` in the stats is `wanted`, and returns the stats.
    pub async fn wait_for_stat(&self, pointer: &str, wanted: impl Into<Value>) -> Value {
        let wanted = wanted.into();
        let what = format!("{pointer} to be {wanted}");
        eventually(&what, async || {
            Some(self.stats().await).filter(|stats| stats.pointer(pointer) == Some(&wanted))
        })
        .await
    }

    /// The log, once it holds `count` entries.
    pub async fn wait_for_log(&self, count: usize) -> Vec<Value> {
        self.wait_for_stat("/head", count).await;
        self.log().await
    }

    /// The dead letters, oldest first, once there are `count` of them.
    pub async fn wait_for_letters(&self, count: usize) -> Vec<Value> {
        self.wait_for_stat("/failedCount", count).await;
        self.pages("/dead-letters?after", &uuid::Uuid::nil().to_string()).await
    }

    /// The value of one series, such as `throughline_events_stored_total`.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let reply = self.get("/metrics").await;
        reply
            .text()
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}
