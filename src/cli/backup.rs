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
    backup::{self, BackupError},
    broker::{
        embedded::EmbeddedBroker,
        rabbitmq::{self, QueueCount},
        topology::{Topology, WORK_QUEUE},
    },
    config::Config,
};

/// For asking RabbitMQ what the backup lacks. The backup itself needs no broker.
const BROKER_PATIENCE: Duration = Duration::from_secs(10);

pub(super) async fn export(config: &Config) -> Result<(), Failure> {
    let (store, database) = app::open_store(config, Purpose::ReadOnly).await?;
    let topology = app::topology(config, &BTreeMap::new());
    let queues = database.map(|database| EmbeddedBroker::new(database, topology.clone()));
    // Asked first: what leaves the queues after this may be missing from the backup all the same.
    let warnings =
        if queues.is_none() { left_in_rabbitmq(config, &topology).await } else { Vec::new() };

    let progress = output::progress(Some(0), false);
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let head = backup::export(&*store, queues.as_ref(), &mut out, &progress)
        .await
        .map_err(Failure::new)?;
    progress.finish_and_clear();
    eprintln!("Exported the log up to seq {head}.");
    warnings.iter().for_each(|warning| eprintln!("Warning: {warning}."));
    Ok(())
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
        let (log, head) = (if self.new_log_id { Uuid::new_v4() } else { header.log }, header.head);

        let (store, database) = app::open_store(config, Purpose::Write).await?;
        let topology = app::topology(config, &BTreeMap::new());
        // In RabbitMQ, waiting events are ones that the restored log should still get.
        if let Some(database) = &database
            && !EmbeddedBroker::new(database.clone(), topology.clone())
                .waiting(0)
                .await
                .map_err(Failure::new)?
                .is_empty()
        {
            return Err(Failure::new(backup::NOT_EMPTY));
        }
        let broker = app::open_broker(config, database, topology.clone()).await?;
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
