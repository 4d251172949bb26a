//! Restores a stream from its continuous backup: at the start of a node whose store is empty, and for
//! `throughline restore`.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Backend, Setup, TransferError,
    backend::{self, OpenStore, Purpose, Queues},
    backup::ImportTarget,
};
use crate::{
    config::{BackupSpec, MAIN_STREAM},
    features::backup::{
        BackupError,
        continuous::{
            Bucket, BucketError, Destination, Identity, Manifest, OnDamage, Restore, Restored,
        },
    },
    runtime::outage::OpenError,
    storage::{Result, Store, log::Lease, state},
};

/// Of several nodes that start on one empty database, only the holder of this lease restores it.
const LEASE: &str = "restore";
/// A dead owner's last commit may still be on its way, so a commit this early shows no living owner.
const LATE_COMMIT_TIME: Duration = Duration::from_secs(3);
const LOG_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum StoreCondition {
    Empty,
    PartlyRestored,
    InUse,
}

async fn condition_of(store: &dyn Store) -> Result<StoreCondition> {
    let is_importing = state::IMPORTING.load(store).await?;
    Ok(if is_importing && state::RESTORING.load(store).await? {
        StoreCondition::PartlyRestored
    } else if is_importing || !state::LOG_ID.load(store).await?.is_nil() || store.head().await? > 0
    {
        StoreCondition::InUse
    } else {
        StoreCondition::Empty
    })
}

async fn destination(
    setup: &Setup,
    spec: &BackupSpec,
    (store, queues): &OpenStore<'_>,
) -> Result<Destination, OpenError> {
    let place = match queues {
        Queues::Embedded(database) => database.folder_id().to_string(),
        Queues::RabbitMq(_) => setup.config.settings.storage.mongo_db_name.clone(),
    };
    let name = format!("{} {place}", backend::store_id(&setup.config, &**store).await?);
    let bucket = Bucket::open(spec)?.of_stream(&setup.config.stream);
    Ok(Destination { spec: spec.clone(), bucket, identity: Identity { name, lease: spec.lease } })
}

impl Backend {
    /// If the stream has a backup, an empty store is first restored from it, and any other store
    /// must be allowed to write to it.
    pub async fn open(setup: &Setup) -> Result<Self, OpenError> {
        let (opened, backup) = open_store(setup).await?;
        Self::on(setup, opened, backup).await
    }
}

async fn open_store(setup: &Setup) -> Result<(OpenStore<'_>, Option<Destination>), OpenError> {
    let opened = backend::open_store(setup, Purpose::Write).await?;
    let Some(spec) = &setup.config.backup else { return Ok((opened, None)) };
    let (destination, store) = (destination(setup, spec, &opened).await?, opened.0.clone());
    if condition_of(&*store).await? == StoreCondition::InUse {
        destination.identity.check_at_start(&destination.bucket, &*store).await?;
        return Ok((opened, Some(destination)));
    }

    let lease = Lease::new(store, LEASE);
    let lease = lease.user();
    lease.take(async || Ok(())).await?;
    let restored = tokio::select! {
        restored = restore_at_start(setup, opened, &destination) => restored,
        lost = lease.renew_until_lost() => {
            lost?;
            Err(OpenError::Unreachable("another node has taken over the restore".into()))
        }
    };
    lease.release().await?;
    Ok((restored?, Some(destination)))
}

async fn restore_at_start<'a>(
    setup: &'a Setup,
    opened: OpenStore<'a>,
    Destination { bucket, identity, .. }: &Destination,
) -> Result<OpenStore<'a>, OpenError> {
    // Another node of this store may have restored it while this one waited for the lease.
    if condition_of(&*opened.0).await? == StoreCondition::InUse {
        return Ok(opened);
    }
    let logged_at = Mutex::new(Instant::now());
    let progress = |entries, of| {
        let mut logged_at = logged_at.lock();
        if logged_at.elapsed() >= LOG_INTERVAL {
            tracing::info!(entries, of, "restoring the backup");
            *logged_at = Instant::now();
        }
    };
    let started = Instant::now();
    let restore = loop {
        let manifest = read_manifest(setup, bucket).await?;
        let restore = Restore { bucket, manifest, on_damage: OnDamage::Fail, progress: &progress };
        match restore.wait_for_turn(identity).await {
            Err(BucketError::NotOurs(_)) if started.elapsed() < LATE_COMMIT_TIME => {}
            turn => break turn.map(|()| restore)?,
        }
    };
    if restore.manifest.is_empty() {
        return Ok(opened);
    }

    tracing::info!(url = bucket.url(), "the store is empty, so the backup is restored");
    let restored = async {
        let target = target_for(setup, opened, &restore).await?;
        let restored = restore.run_as(identity, target.borrow(&setup.config)).await;
        target.close().await;
        Ok::<_, TransferError>(restored?)
    };
    let Restored { header, .. } = restored.await.map_err(|error| match error {
        TransferError::Open(error) => error,
        TransferError::Backup(error) => start_error(setup, error),
    })?;
    tracing::info!(log = %header.log, head = header.head, "the backup is restored");
    backend::open_store(setup, Purpose::Write).await
}

/// A stream other than `main` is opened again after an outage, so damage must not count as one there.
fn start_error(setup: &Setup, error: BackupError) -> OpenError {
    let is_final = match error.downcast_ref() {
        Some(BucketError::NotOurs(_) | BucketError::Conflict) => true,
        Some(BucketError::Damaged { .. }) => setup.config.stream != MAIN_STREAM,
        _ => false,
    };
    if is_final {
        OpenError::Refused(explain(error))
    } else {
        OpenError::Unreachable(explain(error))
    }
}

/// Waits for a bucket that is not up yet, but not for one that refuses.
async fn read_manifest(setup: &Setup, bucket: &Bucket) -> Result<Manifest, OpenError> {
    let read = || async {
        match Manifest::read(bucket).await {
            Err(BucketError::Unreachable(cause)) => Err(OpenError::Unreachable(cause)),
            read => Ok(read),
        }
    };
    Ok(backend::retry_while_starting(&setup.config, read).await??)
}

pub enum RestoreOutcome {
    Restored(Box<Restored>),
    NoBackup,
    /// The store has a log, and was left as it is.
    StoreInUse,
}

/// Restores the stream of `setup`, and writes nothing to the bucket.
pub async fn restore(
    setup: &Setup,
    bucket: &Bucket,
    on_damage: OnDamage,
    progress: &(dyn Fn(u64, u64) + Send + Sync),
) -> Result<RestoreOutcome, TransferError> {
    let manifest = read_manifest(setup, bucket).await?;
    if manifest.is_empty() {
        return Ok(RestoreOutcome::NoBackup);
    }
    let restore = Restore { bucket, manifest, on_damage, progress };
    let opened = backend::open_store(setup, Purpose::Write).await?;
    if condition_of(&*opened.0).await.map_err(OpenError::from)? == StoreCondition::InUse {
        return Ok(RestoreOutcome::StoreInUse);
    }
    let lease = Lease::new(opened.0.clone(), LEASE);
    let lease = lease.user();
    if !lease.try_hold().await.map_err(OpenError::from)? {
        return Err(BackupError::from("another restore into this store is running").into());
    }
    let restored = async {
        let target = target_for(setup, opened, &restore).await?;
        let restored = restore.run(target.borrow(&setup.config)).await;
        target.close().await;
        Ok(RestoreOutcome::Restored(Box::new(restored?)))
    };
    let restored = tokio::select! {
        restored = restored => restored,
        _ = lease.renew_until_lost() => Err(BackupError::from("the store's lease was lost").into()),
    };
    let _ = lease.release().await;
    restored.map_err(|error| match error {
        TransferError::Backup(error) => BackupError::from(explain(error)).into(),
        error => error,
    })
}

/// Checks the manifest, and then removes what an interrupted restore has left in the store.
async fn target_for<'a>(
    setup: &'a Setup,
    mut opened: OpenStore<'a>,
    restore: &Restore<'_>,
) -> Result<ImportTarget, TransferError> {
    let lineage = restore.header()?.lineage();
    let store: Arc<dyn Store> = opened.0.clone();
    if condition_of(&*store).await.map_err(OpenError::from)? != StoreCondition::PartlyRestored {
        ImportTarget::check_empty(setup, &opened).await?;
    } else {
        // The store keeps its id, so that it need not wait for its own lease on the backup.
        let id = backend::store_id(&setup.config, &*store).await?;
        store.clear().await.map_err(OpenError::from)?;
        opened = backend::open_store(setup, Purpose::Write).await?;
        state::STORE_ID.save(&*opened.0, 1, &id).await.map_err(OpenError::from)?;
    }
    ImportTarget::open(setup, opened, &lineage).await
}

fn explain(error: BackupError) -> String {
    match error.downcast_ref() {
        Some(BucketError::Damaged { .. }) => format!(
            "{error}. `throughline backup verify` lists all damage, and `throughline restore \
             --skip-damaged` restores the rest"
        ),
        _ => error.to_string(),
    }
}
