//! CPU and memory, and ratios from interleaved runs, since a shared machine's speed drifts.

use std::fmt::Write;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::time::{ClockId, clock_gettime};

pub(crate) const CONCURRENCY: usize = 16;

pub(crate) fn own_cpu() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// A process and its children.
fn family(pid: u32) -> Vec<u32> {
    let parent = |other: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{other}/status")).unwrap_or_default();
        status.lines().any(|line| line == format!("PPid:\t{pid}"))
    };
    let all = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    all.filter(parent).chain([pid]).collect()
}

pub(crate) fn cpu_of(pid: u32) -> Duration {
    let threads = family(pid)
        .into_iter()
        .flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap());
    let times = threads
        .filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    times.map(|line| Duration::from_nanos(line.split(' ').next().unwrap().parse().unwrap())).sum()
}

pub(crate) fn resident_mib(pid: u32) -> f64 {
    family(pid).into_iter().map(|pid| status_mib(pid, "VmRSS:")).sum()
}

pub(crate) fn status_mib(pid: u32, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

/// This process's CPU microseconds for each of `calls`, spread over tasks that each get a state.
pub(crate) async fn cpu_per_call<S, F>(
    calls: usize,
    states: &mut Vec<S>,
    work: impl Fn(S, usize) -> F,
) -> f64
where
    S: Send + 'static,
    F: Future<Output = S> + Send + 'static,
{
    let (before, each) = (own_cpu(), calls / states.len());
    let tasks = states.drain(..).map(|state| tokio::spawn(work(state, each))).collect::<Vec<_>>();
    states.extend(join_all(tasks).await.into_iter().map(Result::unwrap));
    (own_cpu() - before).as_secs_f64() * 1e6 / (each * states.len()) as f64
}

pub(crate) fn quantile(mut values: Vec<f64>, part: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * part).round() as usize]
}

/// Of each round's ratio.
pub(crate) fn quartiles_of_ratios(own: &[f64], other: &[f64]) -> [f64; 3] {
    let ratios: Vec<_> = own.iter().zip(other).map(|(own, other)| own / other).collect();
    [0.25, 0.5, 0.75].map(|part| quantile(ratios.clone(), part))
}

/// Each bar is a title, a name and a ratio.
#[derive(Default)]
pub(crate) struct Chart(Vec<(String, &'static str, f64)>);

impl Chart {
    /// Measures each contender once a round, in turning order, after one round to warm up.
    /// Reports the median of each round's ratio to the first, and returns the samples.
    pub(crate) async fn compare(
        &mut self,
        title: &str,
        names: &[&'static str],
        rounds: usize,
        mut measure: impl AsyncFnMut(usize) -> f64,
    ) -> Vec<Vec<f64>> {
        let mut samples = vec![Vec::new(); names.len()];
        for round in 0..=rounds {
            for index in (0..names.len()).map(|turn| (turn + round) % names.len()) {
                let sample = measure(index).await;
                samples[index].extend((round > 0).then_some(sample));
            }
        }
        println!("\n{title}");
        for (name, own) in names.iter().zip(&samples) {
            let [low, middle, high] = quartiles_of_ratios(own, &samples[0]);
            println!(
                "  {name:<22} {middle:.2}  (quartiles {low:.2} to {high:.2}; {:.1} us)",
                quantile(own.clone(), 0.5)
            );
            self.0.push((title.into(), name, middle));
        }
        samples
    }

    pub(crate) fn svg(&self) -> String {
        let (mut body, mut y, mut last_title) = (String::new(), 0, "");
        for (title, name, ratio) in &self.0 {
            if std::mem::replace(&mut last_title, title) != title {
                y += 30;
                writeln!(body, r#"<text x="10" y="{y}" font-weight="bold">{title}</text>"#)
                    .unwrap();
            }
            y += 18;
            let (width, top) = ((ratio.min(2.5) * 160.0) as u32, y - 11);
            let fill = if name.starts_with("freshtls") { "#1a7f64" } else { "#9aa4b0" };
            writeln!(body, r#"<text x="20" y="{y}">{name}</text><rect x="170" y="{top}" width="{width}" height="13" fill="{fill}"/>"#).unwrap();
            writeln!(body, r#"<text x="{}" y="{y}">{ratio:.2}</text>"#, width + 176).unwrap();
        }
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"620\" height=\"{}\" font-family=\"sans-serif\" font-size=\"13\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n",
            y + 15
        )
    }
}
