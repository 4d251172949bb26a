//! Why a command failed, by its exit code.

use std::{fmt::Display, io, process::ExitCode};

use crate::{app::StartError, config::ConfigError, outage::OpenError, supervisor::CrashLoop};

/// Trying again may help: a service is unreachable, or a port or a folder is taken.
const FAILED: u8 = 1;
const DEFECT: u8 = 70;
/// Trying again will not help until someone changes something.
const MISCONFIGURED: u8 = 78;

#[derive(Debug)]
pub(super) struct Failure {
    code: u8,
    message: String,
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self { code: FAILED, message: message.to_string() }
    }

    pub fn defect(message: impl Display) -> Self {
        Self { code: DEFECT, ..Self::new(message) }
    }

    pub fn report(self) -> ExitCode {
        eprintln!("throughline: {}", self.message);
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
        let code = if matches!(error, OpenError::Refused(_)) { MISCONFIGURED } else { FAILED };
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

impl From<CrashLoop> for Failure {
    fn from(error: CrashLoop) -> Self {
        Self::defect(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(error)
    }
}
