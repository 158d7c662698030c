//! `kubectl warmset top`.

mod view;

use std::io::{self, IsTerminal};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use console::{Term, truncate_str};
use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use kube::api::ListParams;
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, ResourceExt};
use tokio::time::{MissedTickBehavior, interval};
use warmset_crds::{Gpu, InferenceTask, on_node};

use self::view::View;
use crate::cluster::{ApiError, Cluster, if_allowed};
use crate::exit::Exit;
use crate::names;
use crate::terminal::{self, Format};

const REFRESH: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Options {
    /// Only this node's GPUs
    #[arg(long, value_parser = names::object)]
    node: Option<String>,
    /// Show the jobs of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Keep updating until Ctrl-C [default: true for text on a terminal]
    #[arg(short, long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    watch: Option<bool>,
}

impl Options {
    pub async fn run(&self, cluster: &Cluster, format: Format) -> Result<Exit> {
        let selector = self.node.as_deref().map(on_node).unwrap_or_default();
        let chosen = ListParams::default().fields(&selector);
        let gpus = if_allowed(cluster.list(cluster.cluster_wide(), &chosen).await)?;
        let gpus =
            gpus.context("you may not list GPUs: ask for the cluster role warmset-view-gpus")?;
        let api = cluster.scoped(self.all_namespaces);
        let tasks = if_allowed(cluster.list(api.clone(), &chosen).await)?;
        if tasks.is_none() {
            terminal::note("note: jobs are not shown, because you may not list their tasks");
        }

        let is_screen = format == Format::Text && io::stdout().is_terminal();
        if self.watch.unwrap_or(is_screen) {
            let printer = Printer {
                format,
                is_screen,
                shown: Vec::new(),
                last_view: String::new(),
            };
            return watch(
                cluster.cluster_wide(),
                tasks.map(|_| api),
                &selector,
                printer,
            )
            .await;
        }
        let view = View::of(gpus.iter(), tasks.iter().flatten());
        format.show(&view, || terminal::lines(view.lines(Timestamp::now())))
    }
}

async fn watch(
    gpus: Api<Gpu>,
    tasks: Option<Api<InferenceTask>>,
    selector: &str,
    mut printer: Printer,
) -> Result<Exit> {
    let config = watcher::Config::default().fields(selector);
    let (gpu_store, gpu_writer) = reflector::store();
    let (task_store, task_writer) = reflector::store();
    let has_tasks = tasks.is_some();
    let gpus = watcher(gpus, config.clone()).default_backoff();
    let drop_prompts = |task: &mut InferenceTask| {
        task.managed_fields_mut().clear();
        task.spec.work.prompts = Vec::new();
    };
    let tasks = stream::iter(tasks.map(|api| watcher(api, config).default_backoff()));
    let tasks = tasks.flatten().modify(drop_prompts).reflect(task_writer);
    // `Init` comes before the request is sent, so it does not show that the server is reachable.
    let gpu_events = (gpus.reflect(gpu_writer))
        .filter(|event| std::future::ready(!matches!(event, Ok(watcher::Event::Init))))
        .map(|event| event.map(drop).map_err(ApiError::of_watch));
    let task_errors = tasks.filter_map(|event| async { ApiError::of_watch(event.err()?) });
    let mut events = pin!(stream::select(gpu_events, task_errors.map(Some).map(Err)));

    let mut ticks = interval(REFRESH);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut is_connected = true;
    loop {
        tokio::select! {
            event = events.next() => match event.context("the watch ended")? {
                Err(Some(refusal)) => return Err(refusal.into()),
                event => is_connected = event.is_ok(),
            },
            _ = ticks.tick() => {
                let has_gpus = gpu_store.wait_until_ready().now_or_never().is_some();
                if has_gpus && (!has_tasks || task_store.wait_until_ready().now_or_never().is_some()) {
                    let (gpus, tasks) = (gpu_store.state(), task_store.state());
                    let view = View::of(gpus.iter().map(AsRef::as_ref), tasks.iter().map(AsRef::as_ref));
                    printer.show(&view, is_connected)?;
                }
            }
        }
    }
}

/// A screen is redrawn in place. A pipe gets the whole view again whenever it changes.
struct Printer {
    format: Format,
    is_screen: bool,
    shown: Vec<String>,
    last_view: String,
}

impl Printer {
    fn show(&mut self, view: &View, is_connected: bool) -> Result<()> {
        let mut lines = view.lines(Timestamp::now());
        if !is_connected {
            let warning = "The API server is unreachable, so this may be out of date.";
            lines.insert(0, warning.to_owned());
        }
        if self.is_screen {
            let screen = Term::buffered_stdout();
            let (rows, columns) = screen.size();
            let lines = fit(lines, rows.into(), columns.into());
            if lines != self.shown {
                screen.clear_last_lines(self.shown.len())?;
                lines.iter().try_for_each(|line| screen.write_line(line))?;
                screen.flush()?;
                self.shown = lines;
            }
            return Ok(());
        }
        let json = serde_json::to_string(view)?;
        if json != self.last_view {
            match self.format {
                Format::Text => terminal::print(&(terminal::lines(lines) + "\n"))?,
                Format::Json => terminal::print_json_line(view)?,
            }
            self.last_view = json;
        }
        Ok(())
    }
}

/// Cuts the view to the screen, because a line that wraps or scrolls away cannot be redrawn. The last
/// row is left for the cursor.
fn fit(mut lines: Vec<String>, rows: usize, columns: usize) -> Vec<String> {
    if lines.len() >= rows {
        let hidden = lines.split_off(rows.saturating_sub(2)).len();
        lines.push(format!("{hidden} more lines: use --node, or --watch=false"));
    }
    let cut = |line: &String| truncate_str(line, columns.saturating_sub(1), "…").into_owned();
    lines.iter().map(cut).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_is_cut_to_its_screen() {
        let lines = || {
            ["a very long line", "b", "c", "d"]
                .map(String::from)
                .to_vec()
        };
        assert_eq!(fit(lines(), 5, 80), lines());
        assert_eq!(fit(lines(), 4, 14), ["a very long …", "b", "2 more lines…"]);
    }
}
