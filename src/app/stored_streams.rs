//! Finds the streams that a store has, which a command that was given no configuration file would
//! otherwise not know of.

use std::{collections::BTreeSet, path::Path};

use super::{
    Setup,
    backend::{self, Purpose},
    backend_choice::{BackendChoice, DATABASE_SEPARATOR, STREAMS_FOLDER},
};
use crate::{
    config::is_stream_name,
    runtime::outage::OpenError,
    storage::{sqlite::database::Database, state},
};

impl Setup {
    /// The streams that the store knows of, and the configuration does not.
    pub async fn unconfigured_streams(&self) -> Result<BTreeSet<String>, OpenError> {
        let mut names = match &self.backend {
            BackendChoice::Embedded { data_dir } => in_folder(&data_dir.join(STREAMS_FOLDER)),
            BackendChoice::Services { mongo, mongo_db_name, .. } => {
                let (main, _) = backend::open_store(self, Purpose::ReadOnly).await?;
                let mut names = state::STREAMS.load(&*main).await.unwrap_or_default();
                let prefix = [mongo_db_name, DATABASE_SEPARATOR].concat();
                let databases = mongo.database_names().await?;
                names.extend(
                    databases.iter().filter_map(|name| Some(name.strip_prefix(&prefix)?.into())),
                );
                names.into_iter().collect()
            }
        };
        names.retain(|name| self.stream(name).is_err());
        Ok(names)
    }

    /// Returns the setup of a stream. One that the configuration lacks lies beside `main`.
    pub fn any_stream(&self, name: &str) -> Result<Self, OpenError> {
        let (config, backend) = match self.stream(name) {
            Ok(stream) => (stream.config.clone(), stream.backend.clone()),
            Err(_) if is_stream_name(name) => {
                (self.config.for_stream(name), self.backend.beside_main(name))
            }
            Err(error) => return Err(error),
        };
        let (warnings, others) = Default::default();
        Ok(Self { config, warnings, memory: self.memory.clone(), backend, others })
    }
}

fn in_folder(folder: &Path) -> BTreeSet<String> {
    let children = folder.read_dir().into_iter().flatten().flatten();
    let streams = children.filter(|child| Database::exists_in(&child.path()));
    streams.filter_map(|child| child.file_name().into_string().ok()).collect()
}
