//! The planner and the operator on a large fleet and a tenth of it, and against kube-scheduler.

mod backlog;
mod control_plane;
mod costs;
mod fleet;
mod planner;
mod shape;

use anyhow::Result;
use warmset_bench_report::{Report, Table};

use self::backlog::{Backlog, Drained, Placed};
use self::control_plane::{ControlPlane, Product, SCHEDULER_QPS};
use self::costs::{Costs, growth};
use self::shape::{GPUS_PER_NODE, JOBS_PER_GPU};
use crate::progress::announce;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    product: Product,
    /// The large fleet's GPUs. Twice as many jobs are pending
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(20..=100_000))]
    gpus: u32,
    /// The GPUs, and the jobs or pods, in the race against kube-scheduler
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(2..=100_000))]
    race_gpus: u32,
    /// Runs one part alone
    #[arg(long)]
    only: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    Planner,
    Operator,
    Race,
}

pub async fn run(options: &Options) -> Result<Report> {
    let wants = |part| options.only.is_none_or(|only| only == part);
    let sizes = [options.gpus / 10, options.gpus];
    let mut tables = Vec::new();
    if wants(Part::Planner) {
        announce("Timing the planner");
        let [small, large] = sizes.map(planner::costs);
        tables.push(growth("the planner", sizes, &small?, &large?));
    }
    if wants(Part::Race) {
        tables.extend(race(&options.product, options.race_gpus).await?);
    }
    if wants(Part::Operator) {
        let small = operator_costs(&options.product, sizes[0]).await?;
        let large = operator_costs(&options.product, sizes[1]).await?;
        tables.push(growth("the operator", sizes, &small, &large));
    }
    Ok(Report {
        setting: format!(
            "Fake nodes of {GPUS_PER_NODE} GPUs, with {JOBS_PER_GPU} pending jobs a GPU, or one in \
             the race; kube-scheduler may make {SCHEDULER_QPS} requests a second"
        ),
        tables,
    })
}

/// From its start until each GPU has a job and a bound worker, and it has nothing left to write.
async fn operator_costs(product: &Product, gpus: u32) -> Result<Costs> {
    let jobs = gpus * JOBS_PER_GPU;
    let plane = populate(product, gpus, jobs).await?;
    announce("Running the operator");
    let backlog = Backlog::watch(&plane.client).await?;
    let mut operator = plane.start_operator(product).await?;
    let drained = backlog.drain(&mut operator, gpus, Placed::BoundPod).await?;
    plane.settle().await?;
    operator.check()?;
    let process = operator.process();
    Ok(vec![
        ("peak memory, MiB".into(), process.peak_mib()?),
        ("processor time, s".into(), process.cpu_seconds()?),
        ("time to fill every GPU, s".into(), drained.seconds),
    ])
}

/// Each side has new control planes of its own, with the same nodes.
async fn race(product: &Product, gpus: u32) -> Result<[Table; 2]> {
    let bound = run_scheduler(product, gpus, Pods::Exist).await?;
    let created = run_scheduler(product, gpus, Pods::AreCreated).await?;
    let [cold, warm] = run_operator(product, gpus).await?;

    let sides = ["Warmset", "kube-scheduler", "ratio"];
    let mut rates = Table::new(format!("placed a second, of {gpus}"), &sides);
    let mut writes = Table::new("API writes each, by the last placement", &sides[..2]);
    let count = f64::from(gpus);
    for (name, pair) in [
        ("workers there, against binding", [&warm, &bound]),
        ("no workers, against binding", [&cold, &bound]),
        (
            "no workers, against creating and binding",
            [&cold, &created],
        ),
    ] {
        let [ours, theirs] = pair.map(|side| count / side.seconds);
        rates.row(name, &[ours, theirs, ours / theirs]);
        writes.row(name, &pair.map(|side| side.writes / count));
    }
    Ok([rates, writes])
}

#[derive(Clone, Copy)]
enum Pods {
    /// They are all there when the scheduler starts.
    Exist,
    /// A client creates them as fast as it can, while the scheduler runs.
    AreCreated,
}

async fn run_scheduler(product: &Product, gpus: u32, pods: Pods) -> Result<Drained> {
    let (early, late) = match pods {
        Pods::Exist => (gpus, 0),
        Pods::AreCreated => (0, gpus),
    };
    announce(&format!(
        "Running kube-scheduler: {early} pods wait, and {late} follow"
    ));
    let plane = ControlPlane::start(product).await?;
    fleet::create_nodes(&plane.client, gpus).await?;
    fleet::create_pods(&plane.client, early).await?;
    let backlog = Backlog::watch(&plane.client).await?;
    let mut scheduler = plane.start_scheduler()?;
    let create = async {
        if late > 0 {
            // The scheduler fills its caches meanwhile.
            plane.settle().await?;
        }
        fleet::create_pods(&plane.client, late).await
    };
    let drain = backlog.drain(&mut scheduler, gpus, Placed::BoundPod);
    Ok(tokio::try_join!(drain, create)?.0)
}

/// First with no workers, and then with those that the first run has left.
async fn run_operator(product: &Product, gpus: u32) -> Result<[Drained; 2]> {
    let plane = populate(product, gpus, gpus).await?;
    let drain = async |goal| {
        let backlog = Backlog::watch(&plane.client).await?;
        let mut operator = plane.start_operator(product).await?;
        backlog.drain(&mut operator, gpus, goal).await
    };
    announce("Running the operator with no workers");
    let cold = drain(Placed::BoundPod).await?;
    announce("Running the operator with a warm worker on each GPU");
    let orders = fleet::warm_the_workers(&plane.client).await?;
    fleet::create_jobs(&plane.client, orders.into_iter()).await?;
    Ok([cold, drain(Placed::Task).await?])
}

async fn populate(product: &Product, gpus: u32, jobs: u32) -> Result<ControlPlane> {
    announce(&format!("Creating {gpus} Gpus and {jobs} jobs"));
    let plane = ControlPlane::start(product).await?;
    fleet::create_nodes(&plane.client, gpus).await?;
    fleet::create_gpus(&plane.client, gpus).await?;
    fleet::create_jobs(&plane.client, fleet::orders(jobs)).await?;
    Ok(plane)
}
