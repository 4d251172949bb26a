//! One stream's folder in an object store. No type of the `object_store` crate leaves this file, and
//! no error that leaves it has a credential.

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::{
    BackoffConfig, Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
    aws::AmazonS3Builder, azure::MicrosoftAzureBuilder, gcp::GoogleCloudStorageBuilder,
    local::LocalFileSystem, path::Path,
};
use secrecy::ExposeSecret;

use super::error::{BucketError, Result};
use crate::{config::BackupSpec, runtime::outage::root_cause};

const MAX_CAUSE_CHARS: usize = 300;
/// The value of a variable that has one of these in its name is cut out of errors.
const SECRET_NAMES: [&str; 4] = ["KEY", "SECRET", "TOKEN", "PASSWORD"];

#[derive(Clone)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    spec: Arc<BackupSpec>,
    /// The folder's URL, with no slash at its end.
    url: String,
}

/// The three providers' builders have the same methods, but no trait in common.
macro_rules! build {
    ($builder:ty, $spec:expr) => {{
        // The backup has its own loop for outages, so the client gives up early.
        let retry = RetryConfig {
            backoff: BackoffConfig::default(),
            max_retries: 2,
            retry_timeout: Duration::from_secs(5),
        };
        let mut builder = <$builder>::new().with_url($spec.url.as_str()).with_retry(retry);
        for (name, value) in &$spec.variables {
            if let Ok(key) = name.to_ascii_lowercase().parse() {
                builder = builder.with_config(key, value.expose_secret());
            }
        }
        builder.build().map(|store| Arc::new(store) as Arc<dyn ObjectStore>)
    }};
}

impl Bucket {
    /// Makes a client for the folder that holds all streams. No request is sent.
    pub fn open(spec: &BackupSpec) -> Result<Self> {
        let store = match spec.url.scheme() {
            "s3" => build!(AmazonS3Builder, spec),
            "gs" => build!(GoogleCloudStorageBuilder, spec),
            "az" => build!(MicrosoftAzureBuilder, spec),
            _ => Ok(Arc::new(LocalFileSystem::new().with_fsync(true)) as _),
        };
        let url = spec.url.as_str().trim_end_matches('/').to_owned();
        let unusable = |error: Error| {
            BucketError::NotOurs(format!(
                "cannot use {url} for the backup: {}",
                cause(spec, &error)
            ))
        };
        let prefix = Path::from_url_path(spec.url.path()).map_err(Error::from).map_err(unusable)?;
        Ok(Self { store: store.map_err(unusable)?, prefix, spec: Arc::new(spec.clone()), url })
    }

    pub fn of_stream(&self, name: &str) -> Self {
        let (prefix, url) = (self.prefix.clone().join(name), format!("{}/{name}", self.url));
        Self { prefix, url, ..self.clone() }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Returns the names of the folders in this one.
    pub async fn folders(&self) -> Result<Vec<String>> {
        self.check_exists()?;
        let listing = self.store.list_with_delimiter(Some(&self.prefix)).await;
        let folders = listing.map_err(|error| self.error(&error))?.common_prefixes;
        Ok(folders.iter().filter_map(|folder| Some(folder.filename()?.into())).collect())
    }

    /// Lists the sizes of the objects in `folder`, by their names within the stream's folder.
    pub(super) async fn list(&self, folder: &str) -> Result<BTreeMap<String, u64>> {
        self.check_exists()?;
        let named = |meta: ObjectMeta| {
            (format!("{folder}/{}", meta.location.filename().unwrap_or_default()), meta.size)
        };
        let listing = self.store.list(Some(&self.path(folder))).map_ok(named);
        listing.try_collect().await.map_err(|error| self.error(&error))
    }

    /// Returns `None` if the object is missing.
    pub(super) async fn modified_at(&self, name: &str) -> Result<Option<Timestamp>> {
        match self.store.head(&self.path(name)).await {
            Ok(meta) => Ok(Timestamp::from_millisecond(meta.last_modified.timestamp_millis()).ok()),
            Err(Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.error(&error)),
        }
    }

    pub(super) async fn get(&self, name: &str) -> Result<Bytes> {
        match async { self.store.get(&self.path(name)).await?.bytes().await }.await {
            Err(Error::NotFound { .. }) => Err(self.damaged(name, "is missing")),
            read => read.map_err(|error| self.error(&error)),
        }
    }

    pub(super) async fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.put_as(PutMode::Overwrite, name, bytes).await
    }

    /// Fails with [`BucketError::Conflict`] if the object exists.
    pub(super) async fn create(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.put_as(PutMode::Create, name, bytes).await
    }

    async fn put_as(&self, mode: PutMode, name: &str, bytes: Bytes) -> Result<()> {
        match self.store.put_opts(&self.path(name), bytes.into(), mode.into()).await {
            Err(Error::AlreadyExists { .. }) => Err(BucketError::Conflict),
            put => put.map(drop).map_err(|error| self.error(&error)),
        }
    }

    pub(super) async fn delete(&self, names: &[String]) -> Result<()> {
        let paths: Vec<_> = names.iter().map(|name| Ok(self.path(name))).collect();
        let mut deletions = self.store.delete_stream(stream::iter(paths).boxed());
        while let Some(deleted) = deletions.next().await {
            match deleted {
                Ok(_) | Err(Error::NotFound { .. }) => {}
                Err(error) => return Err(self.error(&error)),
            }
        }
        Ok(())
    }

    /// A local file is written under a name that has `#`, and is then renamed. A crash leaves such
    /// a file behind, where no listing shows it, so an erasure would miss its content.
    pub(super) fn remove_unfinished_files(&self, folder: &str) {
        let stream = self.prefix.filename().unwrap_or_default();
        let files =
            self.local_folder().and_then(|all| all.join(stream).join(folder).read_dir().ok());
        for file in files.into_iter().flatten().flatten() {
            if file.file_name().to_string_lossy().contains('#') {
                let _ = fs::remove_file(file.path());
            }
        }
    }

    pub(super) fn damaged(&self, name: &str, fault: impl Into<String>) -> BucketError {
        BucketError::Damaged { object: format!("{}/{name}", self.url), fault: fault.into() }
    }

    fn path(&self, name: &str) -> Path {
        name.split('/').fold(self.prefix.clone(), |path, part| path.join(part))
    }

    fn local_folder(&self) -> Option<PathBuf> {
        self.spec.url.to_file_path().ok().filter(|_| self.spec.url.scheme() == "file")
    }

    /// A local backup's parent folder plays the part of the bucket. If that folder is missing, a
    /// volume may not be mounted, and the backup must not be taken for empty.
    fn check_exists(&self) -> Result<()> {
        match self.local_folder().as_deref().and_then(|folder| folder.parent()) {
            Some(parent) if !parent.is_dir() => Err(BucketError::Refused(format!(
                "cannot use the backup at {}: the folder {} does not exist",
                self.url,
                parent.display()
            ))),
            _ => Ok(()),
        }
    }

    fn error(&self, error: &Error) -> BucketError {
        let cause = cause(&self.spec, error);
        let has_status = |status| cause.contains(&format!("status code: {status}"));
        let reason = if has_status(401) || has_status(403) {
            "the credentials are refused"
        } else if has_status(404) {
            "the bucket does not exist"
        } else {
            let text = format!("cannot reach the backup at {}: {cause}", self.url);
            return BucketError::Unreachable(text);
        };
        BucketError::Refused(format!("cannot use the backup at {}: {reason} ({cause})", self.url))
    }
}

/// A provider's XML error may quote the key's id and the signed request, so only its code is kept.
fn cause(spec: &BackupSpec, error: &Error) -> String {
    let whole = root_cause(error);
    let code = whole.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<'));
    let before_xml = whole.split('<').next().unwrap_or_default();
    let mut cause = [before_xml, code.map_or("", |(code, _)| code)].concat();
    for (name, value) in &spec.variables {
        if SECRET_NAMES.iter().any(|word| name.contains(word)) {
            cause = cause.replace(value.expose_secret(), &format!("<{name}>"));
        }
    }
    cause.chars().take(MAX_CAUSE_CHARS).collect()
}
