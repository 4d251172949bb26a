//! Command failures and their exit codes.

use std::{fmt::Display, io, process::ExitCode};

use crate::{
    app::{StartError, TransferError},
    config::ConfigError,
    runtime::{outage::OpenError, supervisor::Aborted},
};

/// Retrying may help: a service is unreachable, or a port or a folder is in use.
const FAILED: u8 = 1;
const DEFECT: u8 = 70;
/// Trying again will not help until someone changes something.
const MISCONFIGURED: u8 = 78;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct Failure {
    code: u8,
    message: String,
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self { code: FAILED, message: message.to_string() }
    }

    /// Ends a command early, with exit code 0 and no message.
    pub fn silent_success() -> Self {
        Self { code: 0, message: String::new() }
    }

    pub fn report(self) -> ExitCode {
        if self.code != 0 {
            eprintln!("throughline: {self}");
        }
        self.code.into()
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self { code: MISCONFIGURED, ..Self::new(error) }
    }
}

impl From<OpenError> for Failure {
    fn from(error: OpenError) -> Self {
        let code = match error {
            OpenError::Refused(_) | OpenError::OtherLog(_) => MISCONFIGURED,
            OpenError::Unreachable(_) | OpenError::Locked(_) => FAILED,
        };
        Self { code, ..Self::new(error) }
    }
}

impl From<StartError> for Failure {
    fn from(error: StartError) -> Self {
        match error {
            StartError::Open(error) => error.into(),
            StartError::Listen(..) => Self::new(error),
        }
    }
}

impl From<TransferError> for Failure {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::Open(error) => error.into(),
            TransferError::Backup(error) => Self::new(error),
        }
    }
}

impl From<Aborted> for Failure {
    fn from(error: Aborted) -> Self {
        let code = if matches!(error, Aborted::CrashLoop) { DEFECT } else { MISCONFIGURED };
        Self { code, ..Self::new(error) }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(error)
    }
}
