//! The settings of the continuous backup.

use std::time::Duration;

use garde::Validate;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use url::Url;

use super::{
    Checker, Environment, placeholders,
    values::{duration, duration_within},
};

/// Each scheme, with the prefix of its provider's environment variables.
const PROVIDERS: [(&str, &str); 3] = [("s3", "AWS_"), ("gs", "GOOGLE_"), ("az", "AZURE_")];

#[derive(Debug, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
#[garde(allow_unvalidated)]
pub struct BackupSettings {
    url: Option<SecretString>,
    #[serde(deserialize_with = "duration")]
    #[garde(custom(duration_within("100ms", "1m")))]
    interval: Duration,
    synchronous: bool,
    #[serde(deserialize_with = "duration")]
    #[garde(custom(duration_within("2s", "10m")))]
    lease: Duration,
}

#[derive(Clone)]
pub struct BackupSpec {
    /// The URL has been checked to hold no credentials, so it may be logged.
    pub url: Url,
    /// The provider's environment variables, which give the endpoint and the credentials.
    pub variables: Vec<(String, SecretString)>,
    pub interval: Duration,
    pub is_synchronous: bool,
    /// An owner that has written nothing for this long may be replaced.
    pub lease: Duration,
}

impl BackupSettings {
    pub(super) fn spec(
        &self,
        environment: &Environment,
        check: &mut Checker<'_>,
    ) -> Option<BackupSpec> {
        let Some(url) = &self.url else {
            if self.synchronous {
                check.report(&["backup", "url"], "is missing, and backup.synchronous needs it");
            }
            return None;
        };
        let url = check.ok_or_report(&["backup", "url"], parse_url(url.expose_secret()))?;
        let provider = PROVIDERS.iter().find(|(scheme, _)| *scheme == url.scheme());
        let variables = environment
            .iter()
            .filter(|(name, _)| provider.is_some_and(|(_, prefix)| name.starts_with(prefix)))
            .filter(|(_, value)| !value.trim().is_empty())
            .map(|(name, value)| (name.clone(), value.trim().into()));
        Some(BackupSpec {
            url,
            variables: variables.collect(),
            interval: self.interval,
            is_synchronous: self.synchronous,
            lease: self.lease,
        })
    }
}

/// No error repeats the URL, in case credentials were written into it.
fn parse_url(text: &str) -> Result<Url, String> {
    const FORMS: &str = "must be s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or \
                         file:///absolute/path";
    placeholders::check(text, "put it in the variable BACKUP_URL")?;
    let url = Url::parse(text).map_err(|_| FORMS)?;
    let is_bucket = PROVIDERS.iter().any(|(scheme, _)| *scheme == url.scheme()) && url.has_host();
    let is_folder = url.scheme() == "file" && url.to_file_path().is_ok();
    let has_extras = !url.username().is_empty()
        || url.password().is_some()
        || url.port().is_some()
        || url.query().is_some()
        || url.fragment().is_some();
    if !is_bucket && !is_folder {
        Err(format!("{FORMS}. The address of an S3 server goes in AWS_ENDPOINT_URL"))
    } else if has_extras {
        Err("may have only a bucket and a prefix. Credentials and the endpoint go in the \
             provider's variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"
            .into())
    } else {
        Ok(url)
    }
}
