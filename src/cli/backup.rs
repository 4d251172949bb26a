//! `throughline export` and `throughline import`.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter},
    path::PathBuf,
    time::Duration,
};

use uuid::Uuid;

use super::{Failure, input, output};
use crate::{
    app::{self, Purpose},
    backup::{self, BackupError, Exported, Spool},
    broker::{
        embedded::EmbeddedBroker,
        rabbitmq::{self, QueueCount},
        topology::{Topology, WORK_QUEUE},
    },
    config::Config,
};

/// For asking RabbitMQ what the backup lacks. The backup itself needs no broker.
const BROKER_PATIENCE: Duration = Duration::from_secs(10);

/// By how much the write-ahead log may grow while an export waits for its reader.
const SNAPSHOT_LOG_BYTES: u64 = 4 << 20;

pub(super) async fn export(config: &Config) -> Result<(), Failure> {
    let (store, database) = app::open_store(config, Purpose::ReadOnly).await?;
    let topology = app::topology(config, &BTreeMap::new());
    let queues = database.clone().map(|database| EmbeddedBroker::new(database, topology.clone()));
    // Asked first: what leaves the queues after this may be missing from the backup all the same.
    let warnings =
        if queues.is_none() { left_in_rabbitmq(config, &topology).await } else { Vec::new() };

    let log_bytes = || database.as_ref().map_or(0, |database| database.log_bytes());
    let tolerated = log_bytes() + SNAPSHOT_LOG_BYTES;
    let mut spool = Spool::new(io::stdout(), || log_bytes() > tolerated);
    let (progress, mut out) =
        (output::progress(Some(0), false), BufWriter::with_capacity(1 << 16, &mut spool));
    let exported = backup::export(&*store, queues.as_ref(), &mut out, &progress).await;
    drop(out);
    store.close().await;
    spool.finish()?;
    progress.finish_and_clear();

    let Exported { head, losses } = exported.map_err(Failure::new)?;
    eprintln!("Exported the log up to seq {head}.");
    warnings.iter().for_each(|warning| eprintln!("Warning: {warning}."));
    if losses.is_empty() {
        return Ok(());
    }
    Err(Failure::new(format!(
        "the store is damaged. The backup holds all the rest, and can be imported. It lacks:\n  {}",
        losses.join("\n  ")
    )))
}

async fn left_in_rabbitmq(config: &Config, topology: &Topology) -> Vec<String> {
    let census = async {
        let census = rabbitmq::census(app::amqp_addresses(config)?, topology);
        Ok::<_, BackupError>(tokio::time::timeout(BROKER_PATIENCE, census).await??)
    };
    let warning = |QueueCount { name, ready, consumers }| {
        match (ready, name.starts_with(WORK_QUEUE)) {
        (0, true) if consumers > 0 => Some("nodes are running, and any accepted events that they have not stored yet are not in this backup".into()),
        (0, _) => None,
        (_, true) => Some(format!("RabbitMQ still holds accepted events that the log lacks ({ready} messages in {name}), and they are not in this backup")),
        (_, false) => Some(format!("RabbitMQ still holds {ready} messages in {name}, and they are not in this backup")),
    }
    };
    match census.await {
        Ok(counts) => counts.into_iter().filter_map(warning).collect(),
        Err(cause) => vec![format!(
            "RabbitMQ may hold accepted events that the log lacks, and could not be asked: {cause}"
        )],
    }
}

#[derive(clap::Args)]
pub(super) struct Import {
    /// What `throughline export` wrote; - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Give the log a new id. Use it for a backup that is older than what readers have seen, so
    /// that they notice
    #[arg(long)]
    new_log_id: bool,
}

impl Import {
    pub async fn run(self, config: &Config) -> Result<(), Failure> {
        let (mut input, progress) = input::open(&self.file)?;
        let header = backup::read_header(&mut input).map_err(Failure::new)?;
        let is_new_log = self.new_log_id || header.needs_new_log_id;
        let (log, head) = (if is_new_log { Uuid::new_v4() } else { header.log }, header.head);

        let (store, database) = app::open_store(config, Purpose::Write).await?;
        let topology = app::topology(config, &BTreeMap::new());
        backup::check_empty(&*store).await.map_err(Failure::new)?;
        match &database {
            Some(database) => {
                let queues = EmbeddedBroker::new(database.clone(), topology.clone());
                if !queues.waiting_ids().await.map_err(Failure::new)?.is_empty() {
                    return Err(Failure::new(backup::NOT_EMPTY));
                }
            }
            // In RabbitMQ, waiting events are ones that the restored log should still get.
            None => {
                let restored = app::owner(config, &*store, header.log).await?;
                app::release_vhost(config, &restored).await?;
            }
        }
        let broker = app::open_broker(config, database, topology.clone(), None).await?;
        let import =
            backup::Import { store: &*store, broker: &*broker, topology: &topology, header, log };
        let outcome = import.run(&mut input).await;
        progress.finish_and_clear();
        store.close().await;
        broker.close().await;
        outcome.map_err(Failure::new)?;
        eprintln!("Imported the log {log} up to seq {head}.");
        Ok(())
    }
}
