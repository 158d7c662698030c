//! The results, as a table or as JSON.

use serde_json::{Value, json};
use warmset_placement::simulator::{Cluster, Trace};

use super::Run;

pub fn setting(trace: &Trace, cluster: &Cluster) -> String {
    format!(
        "{} jobs for {} models on {} GPUs that hold up to {} each; a load takes {} s",
        trace.requests.len(),
        trace.models.len(),
        cluster.gpus.len(),
        cluster.models_per_gpu,
        cluster.load.as_secs_f64(),
    )
}

pub fn table(trace: &Trace, cluster: &Cluster, runs: &[Run]) -> String {
    let head = "POLICY           MEAN WAIT    P99 WAIT  MEAN TOTAL  COLD STARTS   PREFETCHES";
    let rows = runs.iter().map(|run| {
        let summary = run.replay.summary();
        format!(
            "{:<14} {:>9.2} s {:>9.1} s {:>9.1} s {:>11.1}% {:>12}",
            run.name,
            summary.mean_wait_seconds,
            summary.p99_wait_seconds,
            summary.mean_total_seconds,
            summary.cold_share * 100.0,
            summary.prefetches,
        )
    });
    let rows = rows.collect::<Vec<_>>().join("\n");
    format!("{}\n\n{head}\n{rows}\n", setting(trace, cluster))
}

pub fn json(runs: &[Run]) -> String {
    let object = |run: &Run| {
        let summary = run.replay.summary();
        json!({
            "policy": run.name,
            "jobs": run.replay.waits.len(),
            "meanWaitSeconds": summary.mean_wait_seconds,
            "p99WaitSeconds": summary.p99_wait_seconds,
            "meanTotalSeconds": summary.mean_total_seconds,
            "coldShare": summary.cold_share,
            "loadsAhead": summary.prefetches,
        })
    };
    let value = match runs {
        [run] => object(run),
        _ => runs.iter().map(object).collect::<Value>(),
    };
    format!("{value:#}\n")
}
