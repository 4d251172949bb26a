//! One server, from a Docker image or from conda-forge, with the same arguments and files in both.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use parking_lot::Mutex;
use tempfile::TempDir;
use testcontainers::{
    ContainerAsync, GenericImage, ImageExt, core::IntoContainerPort, runners::AsyncRunner,
};

use super::BACKGROUND;
use crate::support::process::{AtExit, Process, allow_many_files};

const CONTAINER_DIR: &str = "/tmp";
pub static MONGO_VERSION: LazyLock<String> =
    LazyLock::new(|| std::env::var("MONGO_VERSION").unwrap_or_else(|_| "8.0".into()));

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Provider {
    Docker,
    Conda,
}

impl Provider {
    /// Docker where an engine answers, unless `TEST_SERVICES` says `docker` or `conda`.
    pub fn chosen() -> Self {
        static CHOSEN: LazyLock<Provider> =
            LazyLock::new(|| match std::env::var("TEST_SERVICES").as_deref() {
                Ok("docker") => Provider::Docker,
                Ok("conda") => Provider::Conda,
                Ok(other) => panic!("TEST_SERVICES must be docker or conda, not {other}"),
                Err(_) if succeeds(Command::new("docker").arg("info")) => Provider::Docker,
                Err(_) => Provider::Conda,
            });
        *CHOSEN
    }

    /// The address at which a server must listen for loopback to reach it.
    pub fn listen_address(self) -> &'static str {
        if self == Self::Docker { "0.0.0.0" } else { "127.0.0.1" }
    }
}

fn succeeds(command: &mut Command) -> bool {
    command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .is_ok_and(|status| status.success())
}

/// A command from conda-forge's packages, which are installed under `target` on first use.
pub fn conda(program: &str) -> Command {
    static PREFIX: LazyLock<Result<PathBuf, String>> = LazyLock::new(|| {
        let packages = [
            format!("mongodb={}", *MONGO_VERSION),
            "rabbitmq-server=4.2".into(),
            "minio-server".into(),
        ];
        let prefix =
            Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("services-{}", *MONGO_VERSION));
        let installed = prefix.join(packages.join("+"));
        if !installed.exists() {
            let mut create = Command::new("micromamba");
            create
                .args(["create", "-q", "-y", "--override-channels", "-c", "conda-forge", "-p"])
                .arg(&prefix);
            let output = create.args(packages).output().map_err(|error| {
                format!(
                    "these tests need a real MongoDB, RabbitMQ and MinIO. Install and start Docker, or put \
                     micromamba on the PATH to have them installed from conda-forge ({error})"
                )
            })?;
            if !output.status.success() {
                return Err(format!(
                    "micromamba failed: {}",
                    String::from_utf8_lossy(&output.stderr)
                ));
            }
            File::create(installed).unwrap();
        }
        Ok(prefix)
    });
    let prefix = PREFIX.as_ref().unwrap_or_else(|why| panic!("{why}"));
    let folders = ["lib/rabbitmq/sbin", "bin"].map(|folder| prefix.join(folder));
    let installed = folders.iter().map(|folder| folder.join(program)).find(|path| path.exists());
    let mut command = Command::new(installed.unwrap_or_else(|| program.into()));
    let path = format!("{}:/usr/bin:/bin", folders[1].display());
    command.env_clear().env("PATH", path).env("LANG", "C.UTF-8").stdin(Stdio::null());
    command
}

/// In arguments, variables and files, `{dir}` stands for the folder that holds the files.
#[derive(Clone, Default)]
pub struct Recipe {
    pub image: (&'static str, &'static str),
    pub command: Vec<String>,
    pub environment: Vec<(&'static str, String)>,
    pub files: Vec<(&'static str, String)>,
    pub ports: Vec<u16>,
}

pub struct Server {
    recipe: Recipe,
    running: Running,
}

enum Running {
    Container(Option<Box<ContainerAsync<GenericImage>>>, #[expect(dead_code)] AtExit),
    Local(Mutex<Option<Process>>, TempDir, #[expect(dead_code)] AtExit),
}

impl Server {
    pub async fn start(provider: Provider, recipe: Recipe) -> Self {
        let running = match provider {
            Provider::Docker => {
                let container = BACKGROUND.spawn(container(recipe.clone())).await.unwrap();
                let reaper = AtExit::run(r#"docker rm -f -v "$1""#, container.id());
                Running::Container(Some(Box::new(container)), reaper)
            }
            Provider::Conda => {
                allow_many_files();
                let folder = tempfile::tempdir().unwrap();
                let dir = folder.path().to_str().unwrap();
                for (name, text) in &recipe.files {
                    fs::write(folder.path().join(name), text.replace("{dir}", dir)).unwrap();
                }
                let reaper = AtExit::run(r#"sleep 1; rm -rf "$1""#, dir);
                Running::Local(Mutex::default(), folder, reaper)
            }
        };
        let server = Self { recipe, running };
        if provider == Provider::Conda {
            server.revive();
        }
        server
    }

    /// As by `kill -9`.
    pub fn kill(&self) {
        match &self.running {
            Running::Container(container, _) => docker(&["kill", container.as_ref().unwrap().id()]),
            Running::Local(process, ..) => drop(process.lock().take()),
        }
    }

    pub fn revive(&self) {
        match &self.running {
            Running::Container(container, _) => {
                docker(&["start", container.as_ref().unwrap().id()])
            }
            Running::Local(process, folder, _) => {
                let log = File::options()
                    .create(true)
                    .append(true)
                    .open(folder.path().join("output"))
                    .unwrap();
                let mut command = self.local(&self.recipe.command, folder.path());
                *process.lock() =
                    Some(Process::spawn(command.stdout(log.try_clone().unwrap()).stderr(log)));
            }
        }
    }

    /// Runs a tool where the server runs.
    pub fn run(&self, words: &[&str]) {
        match &self.running {
            Running::Container(container, _) => {
                let id = container.as_ref().unwrap().id();
                docker(&[&["exec", "--workdir", CONTAINER_DIR, id], words].concat())
            }
            Running::Local(_, folder, _) => assert_success(&mut self.local(words, folder.path())),
        }
    }

    /// The server's process group, where it is a process of ours.
    #[allow(dead_code, reason = "the benchmark uses it")]
    pub fn group(&self) -> Option<u32> {
        let Running::Local(process, ..) = &self.running else { return None };
        process.lock().as_ref().map(Process::id)
    }

    fn local(&self, words: &[impl AsRef<str>], folder: &Path) -> Command {
        let fill = |text: &str| text.replace("{dir}", folder.to_str().unwrap());
        let mut command = conda(words[0].as_ref());
        command.args(words[1..].iter().map(|word| fill(word.as_ref()))).current_dir(folder);
        command.envs(self.recipe.environment.iter().map(|(name, value)| (name, fill(value))));
        command
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        match &mut self.running {
            Running::Container(container, _) => {
                let (container, (done, removed)) =
                    (container.take().unwrap(), std::sync::mpsc::channel());
                BACKGROUND.spawn(async move { done.send(container.rm().await) });
                let _ = removed.recv();
            }
            Running::Local(_, folder, _) if std::thread::panicking() => {
                let output = fs::read_to_string(folder.path().join("output")).unwrap_or_default();
                let last: Vec<_> = output.lines().rev().take(10).collect();
                eprintln!("--- {}, newest line first\n{}", self.recipe.command[0], last.join("\n"));
            }
            Running::Local(..) => {}
        }
    }
}

async fn container(recipe: Recipe) -> ContainerAsync<GenericImage> {
    let fill = |text: &String| text.replace("{dir}", CONTAINER_DIR);
    let mut request =
        GenericImage::new(recipe.image.0, recipe.image.1).with_cmd(recipe.command.iter().map(fill));
    for (name, value) in &recipe.environment {
        request = request.with_env_var(*name, fill(value));
    }
    for (name, text) in &recipe.files {
        request = request.with_copy_to(format!("{CONTAINER_DIR}/{name}"), fill(text).into_bytes());
    }
    for port in &recipe.ports {
        request = request.with_mapped_port(*port, port.tcp());
    }
    // The servers have well-known passwords, so they are only published on loopback.
    let on_loopback = request.with_host_config_modifier(|host| {
        host.publish_all_ports = Some(false);
        for binding in
            host.port_bindings.iter_mut().flat_map(|all| all.values_mut()).flatten().flatten()
        {
            binding.host_ip = Some("127.0.0.1".into());
        }
    });
    on_loopback.start().await.unwrap()
}

fn docker(arguments: &[&str]) {
    assert_success(Command::new("docker").args(arguments));
}

fn assert_success(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
