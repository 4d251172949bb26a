//! Figures over several runs.

#[derive(Default)]
pub struct Report(Vec<(String, Vec<f64>)>);

impl Report {
    pub fn add(&mut self, name: impl ToString, value: f64) {
        let name = name.to_string();
        match self.0.iter_mut().find(|(known, _)| *known == name) {
            Some((_, values)) => values.push(value),
            None => self.0.push((name, vec![value])),
        }
    }

    pub fn print(mut self, title: &str) {
        println!("\n{title}: median (least to most)");
        for (name, values) in &mut self.0 {
            let digits = if quantile(values, 0.5) < 100.0 { 2 } else { 0 };
            let [median, least, most] =
                [0.5, 0.0, 1.0].map(|share| format!("{:.digits$}", quantile(values, share)));
            println!("  {name:<58}{median:>10}  ({least} to {most})");
        }
    }
}

pub fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

/// The seconds of processor time that a process group has used so far.
pub fn processor_time(group: u32) -> f64 {
    let stats = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|process| std::fs::read_to_string(process.ok()?.path().join("stat")).ok());
    let ticks = stats.filter_map(|stat| {
        let fields: Vec<_> = stat
            .rsplit_once(") ")?
            .1
            .split(' ')
            .map(|field| field.parse::<u64>().unwrap_or(0))
            .collect();
        (fields[2] == u64::from(group)).then(|| fields[11] + fields[12])
    });
    ticks.sum::<u64>() as f64 / 100.0
}

/// The percentage of one core that a process group uses while `work` runs.
pub async fn processor_share(group: u32, work: impl Future) -> f64 {
    let (before, started) = (processor_time(group), std::time::Instant::now());
    work.await;
    (processor_time(group) - before) / started.elapsed().as_secs_f64() * 100.0
}
