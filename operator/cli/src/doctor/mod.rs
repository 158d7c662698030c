//! `kubectl warmset doctor`: checks a cluster and its installation, and changes nothing.
//!
//! [`snapshot`] reads the cluster once, and [`dry_run`] asks the API server about a worker's pod.
//! Each check is then a pure function of the snapshot. It takes what it needs with `?`, so it is
//! reported as not checked if the user may not read any of that.

mod admission;
mod autoscaling;
mod dra;
mod dry_run;
mod finding;
mod gpus;
mod hardware;
mod installation;
mod namespace;
mod node;
mod nodes;
mod platform;
mod preset;
mod release;
mod snapshot;
#[cfg(test)]
mod tests;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use self::finding::{Finding, Findings, Unread, Verdict};
use self::snapshot::Snapshot;
use crate::cluster::Cluster;
use crate::exit::Exit;
use crate::terminal::{self, Format};

type Checks = &'static [(&'static str, fn(&Snapshot) -> Findings)];

/// These do not depend on an installation.
const OF_THE_CLUSTER: Checks = &[
    ("Kubernetes", installation::kubernetes),
    ("platform", platform::check),
    ("architectures", hardware::architectures),
    ("NRI", platform::nri),
    ("DRA", dra::check),
    ("GPU sharing", hardware::sharing),
    ("MIG", hardware::mig),
    ("autoscaler", autoscaling::unready_nodes),
    ("resources", installation::resources),
];

const OF_THE_INSTALLATION: Checks = &[
    ("operator", installation::operator),
    ("leader", installation::leader),
    ("version", installation::version),
    ("settings", installation::settings),
    ("preset", preset::check),
    ("device plugin", installation::device_plugin),
    ("policies", installation::policies),
    ("nodes", nodes::readiness),
    ("node selection", nodes::selection),
    ("taints", nodes::taints),
    ("driver upgrade", hardware::driver_upgrade),
    ("runtimes", hardware::runtimes),
    ("routing", hardware::default_runtime),
    ("GPUs", gpus::health),
    ("withheld GPUs", gpus::withheld),
    ("GB10", hardware::unified_memory),
    ("allocation", gpus::allocation),
    ("pools", autoscaling::pools),
    ("workers", installation::workers),
    ("access", namespace::access),
    ("quota", namespace::gpu_quota),
    ("CPU limit", namespace::cpu_limit),
    ("admission", admission::check),
];

#[derive(Debug, Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

pub async fn run(cluster: &Cluster, format: Format) -> Result<Exit> {
    let checks = examine(cluster).await?;
    let done = format.show(&json!({"checks": checks}), || text(&checks))?;
    let has_failed = (checks.iter()).any(|it| it.finding.verdict == Verdict::Failed);
    Ok(if has_failed { Exit::Failed } else { done })
}

async fn examine(cluster: &Cluster) -> Result<Vec<Check>> {
    let snapshot = Box::pin(Snapshot::read(cluster)).await?;
    // Without an installation, each of its checks would fail for the same reason.
    let more = OF_THE_INSTALLATION
        .iter()
        .filter(|_| snapshot.is_installed());
    let checks = OF_THE_CLUSTER
        .iter()
        .chain(more)
        .flat_map(|&(name, check)| {
            let findings = check(&snapshot).unwrap_or_else(|Unread(finding)| vec![finding]);
            (findings.into_iter()).map(move |finding| Check { name, finding })
        });
    Ok(checks.collect())
}

fn text(checks: &[Check]) -> String {
    let mut rows = Vec::new();
    for Check { name, finding } in checks {
        let verdict = format!("{:?}", finding.verdict).to_lowercase();
        rows.push([verdict, (*name).to_owned(), finding.message.clone()]);
        let commands = finding.commands.iter().map(|it| format!("  {it}"));
        let fix = finding.fix.iter().cloned().chain(commands);
        rows.extend(fix.map(|line| [String::new(), String::new(), line]));
    }
    terminal::lines(terminal::table(&rows))
}
