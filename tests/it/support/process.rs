//! Child processes and ports. Whatever a test starts ends with the test run, however that ends.

use std::{
    io::Write,
    net::TcpListener,
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

pub use rustix::process::Signal;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, kill_process_group, setrlimit};

/// A port below the range that the system gives to outgoing connections, so that it is still
/// free when a server starts on it again.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(..20_000).into());
    let mut ports = std::iter::repeat_with(|| 11_000 + NEXT.fetch_add(1, Relaxed) % 20_000);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// Lifts the soft limit on open files, for this process and those that it starts from here on.
pub fn allow_many_files() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Runs a shell command if this process ends while the value is alive, as a static always is.
pub struct AtExit(Child);

impl AtExit {
    pub fn run(script: &str, argument: &str) -> Self {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &format!("read -r _ || {{ {script}; }}"), "sh", argument])
            .process_group(0);
        Self(
            shell
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }
}

impl Drop for AtExit {
    fn drop(&mut self) {
        let _ = self.0.stdin.take().unwrap().write_all(b"\n");
        let _ = self.0.wait();
    }
}

/// A child in a process group of its own, which is killed when the value is dropped.
pub struct Process {
    child: Child,
    _reaper: AtExit,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.process_group(0).spawn();
        let child = child.unwrap_or_else(|error| panic!("{:?}: {error}", command.get_program()));
        Self { _reaper: AtExit::run(r#"kill -9 "-$1""#, &child.id().to_string()), child }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.child), signal);
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// A figure of `/proc/PID/status`, such as `VmRSS`, in MiB.
    pub fn memory(&self, figure: &str) -> f64 {
        self.try_memory(figure).unwrap()
    }

    pub fn try_memory(&self, figure: &str) -> Option<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).ok()?;
        let line = status.lines().find(|line| line.starts_with(figure))?;
        Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.status().is_none() {
            self.signal(Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
