//! `throughline demo`: sensors that drift and now and then overheat, builds, users and logs.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::{Instant, MissedTickBehavior};

use super::{Failure, Remote, client::refusal, output};

const TICK: Duration = Duration::from_millis(50);
const MAX_BATCH_EVENTS: u64 = 5000;
const ROOMS: [&str; 4] = ["boiler-room", "cold-store", "rack-a", "rack-b"];
const USUAL_CELSIUS: [f64; 4] = [64.0, 4.0, 48.0, 55.0];
const REPOSITORIES: [&str; 4] = ["checkout", "search", "mobile", "billing"];
const STEPS: [&str; 4] = ["lint", "build", "test", "deploy"];
const ACTIONS: [&str; 6] = ["page.view", "page.view", "search", "cart.add", "login", "checkout"];

#[derive(clap::Args)]
pub(super) struct Demo {
    /// Events per second
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// Stop after this many events [default: never]
    #[arg(long)]
    count: Option<u64>,
    #[command(flatten)]
    remote: Remote,
}

impl Demo {
    pub async fn run(self) -> Result<(), Failure> {
        let mut client = self.remote.connect()?;
        let mut world =
            World { random: Rng::new(), temperatures: USUAL_CELSIUS, build: 4100, step: 0 };
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let (mut sent, mut owed, mut last) = (0, 1.0, Instant::now());
        let count = self.count.unwrap_or(u64::MAX);
        eprintln!("Sending {} events a second. Ctrl-C stops.", self.rate);
        while sent < count {
            ticks.tick().await;
            // Cap the elapsed time, so that an outage is not followed by a burst to catch up.
            let passed =
                std::mem::replace(&mut last, Instant::now()).elapsed().min(Duration::from_secs(1));
            owed = (owed + passed.as_secs_f64() * f64::from(self.rate))
                .min(f64::from(self.rate) + 1.0);
            let due = (owed as u64).min(count - sent).min(MAX_BATCH_EVENTS);
            if due > 0 {
                let events = Value::from_iter((0..due).map(|_| world.event())).to_string();
                let (status, body) = client.post_events(events, |why| eprintln!("{why}")).await?;
                if !status.is_success() {
                    return Err(refusal(status, &body));
                }
                (sent, owed) = (sent + due, owed - due as f64);
            }
        }
        output::line(format_args!("{sent} sent"))
    }
}

struct World {
    random: Rng,
    temperatures: [f64; ROOMS.len()],
    build: usize,
    /// Counts two per build step: one for its start event and one for its end event.
    step: usize,
}

impl World {
    fn event(&mut self) -> Value {
        let (source, kind, payload) = match self.random.u8(..100) {
            0..35 => self.reading(),
            35..45 => ("ci", "pipeline", self.build_step()),
            45..80 => ("storefront", "app", self.action()),
            _ => ("api", "log", self.log_line()),
        };
        json!({ "source": source, "type": kind, "payload": payload })
    }

    fn reading(&mut self) -> (&'static str, &'static str, Value) {
        let room = self.random.usize(..ROOMS.len());
        let (metric, value, unit) = if self.random.u8(..4) == 0 {
            ("humidity", 38.0 + 12.0 * self.random.f64(), "percent")
        } else {
            let (usual, now) = (USUAL_CELSIUS[room], &mut self.temperatures[room]);
            let surge = if self.random.u8(..80) == 0 { 0.45 * usual } else { 0.0 };
            *now += 0.25 * (usual - *now) + 3.0 * (self.random.f64() - 0.5) + surge;
            ("temperature", *now, "celsius")
        };
        let (id, value) = (format!("{}-{}", &metric[..1], room + 1), (value * 10.0).round() / 10.0);
        (
            ROOMS[room],
            "sensor",
            json!({ "sensorId": id, "metric": metric, "value": value, "unit": unit }),
        )
    }

    fn build_step(&mut self) -> Value {
        let id = format!("{}-{}", REPOSITORIES[self.build % REPOSITORIES.len()], self.build);
        let mut payload =
            json!({ "pipelineId": id, "step": STEPS[self.step / 2], "status": "started" });
        self.step += 1;
        if self.step.is_multiple_of(2) {
            let failed = self.random.u8(..14) == 0;
            payload["status"] = if failed { "failed" } else { "passed" }.into();
            payload["durationMs"] = self.random.u32(4_000..180_000).into();
            if failed || self.step == 2 * STEPS.len() {
                (self.build, self.step) = (self.build + 1, 0);
            }
        }
        payload
    }

    fn action(&mut self) -> Value {
        json!({
            "action": self.random.choice(ACTIONS),
            "userId": format!("u-{}", self.random.u16(1000..1400)),
            "meta": { "platform": self.random.choice(["web", "web", "ios", "android"]) },
        })
    }

    fn log_line(&mut self) -> Value {
        let (severity, body) = match self.random.u8(..100) {
            0..2 => ("error", "payment gateway timed out after 5000 ms".to_owned()),
            2..10 => ("warn", format!("slow query on orders: {} ms", self.random.u16(800..3000))),
            _ => (
                "info",
                format!(
                    "GET /products/{} 200 in {} ms",
                    self.random.u16(1..900),
                    self.random.u8(3..90)
                ),
            ),
        };
        json!({ "body": body, "severity": severity })
    }
}
