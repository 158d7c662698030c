use warmset_core::Policy;
use warmset_placement::Time;
use warmset_placement::simulator::{
    Activity, BatchSize, Cluster, Hardware, Request, Strategy, Synthetic, Trace, replay,
};

use crate::builders::GIB;

const FASTEST: Strategy = Strategy::Policy(Policy::Fastest);

fn cluster(speeds: &[f64]) -> Cluster {
    let gpus = speeds.iter().map(|&speed| Hardware {
        product: speed.to_string(),
        speed,
        memory_bytes: 80 * GIB,
    });
    Cluster {
        gpus: gpus.collect(),
        models_per_gpu: 3,
        model_bytes: 8 * GIB,
        load: Time::from_secs(20),
        start: Time::from_secs(2),
        idle_limit: Some(Time::from_hours(1)),
        seed: 1,
    }
}

fn synthetic(jobs: usize) -> Trace {
    Synthetic {
        jobs,
        models: 30,
        mean_run_seconds: 30.0,
        busy_gpus: 2.0,
        seed: 1,
    }
    .generate()
}

#[test]
fn waits_add_up_as_they_do_on_paper() {
    let requests =
        [(0, 0), (5, 0), (100, 1), (200, 0), (5000, 0)].map(|(arrival, model)| Request {
            arrival: Time::from_secs(arrival),
            model,
            run: Time::from_secs(20),
            batch: None,
        });
    let trace = Trace {
        models: vec!["a".into(), "b".into()],
        requests: requests.into(),
    };
    for (strategy, waits) in [
        (FASTEST, [22, 27, 20, 0, 22]),
        (Strategy::PodPerJob, [22, 49, 22, 22, 22]),
    ] {
        let replay = replay(&trace, &cluster(&[2.0]), &strategy).unwrap();
        assert_eq!(replay.waits, waits.map(Time::from_secs));
    }
}

#[test]
fn fastest_beats_every_other_policy_on_equal_and_on_mixed_fleets() {
    let trace = synthetic(1500);
    for speeds in [[1.0; 6], [0.5, 0.5, 1.0, 1.0, 1.0, 3.0]] {
        let total = |strategy| {
            replay(&trace, &cluster(&speeds), &strategy)
                .unwrap()
                .summary()
                .mean_total_seconds
        };
        let fastest = total(FASTEST);
        let others = Policy::ALL
            .into_iter()
            .filter(|p| ![Policy::Fastest, Policy::Custom].contains(p));
        for other in others.map(Strategy::Policy).chain([Strategy::PodPerJob]) {
            assert!(fastest < total(other.clone()), "{other:?} on {speeds:?}");
        }
    }
}

#[test]
fn nothing_that_happens_later_changes_an_earlier_decision() {
    let (trace, cluster) = (synthetic(600), cluster(&[1.0; 4]));
    let first = replay(&trace, &cluster, &FASTEST).unwrap();
    for cut in [100, 300, 500].map(|job| trace.requests[job].arrival) {
        // Drop the jobs yet to arrive, and lengthen those yet to finish.
        let mut changed = trace.clone();
        changed.requests.retain(|request| request.arrival < cut);
        for (request, &wait) in changed.requests.iter_mut().zip(&first.waits) {
            if request.arrival + wait + request.run >= cut {
                request.run *= 10;
            }
        }
        let second = replay(&changed, &cluster, &FASTEST).unwrap();
        let [before, after] = [&first, &second].map(|replay| {
            let early = replay.spans.iter().filter(|span| span.from < cut);
            early
                .map(|s| (s.gpu, s.model, s.activity, s.from))
                .collect::<Vec<_>>()
        });
        assert_eq!(before, after);
    }
}

/// A batch of ten requests for each second that it takes one GPU, and then short jobs for another model.
fn batch_then_jobs(seconds: u64, parallelism: usize, arrivals: &[u64]) -> Trace {
    let requests = 10 * seconds;
    let batch = Request {
        arrival: Time::ZERO,
        model: 0,
        run: Time::from_secs(seconds),
        batch: Some(BatchSize {
            requests,
            parallelism,
        }),
    };
    let jobs = arrivals.iter().map(|&arrival| Request {
        arrival: Time::from_secs(arrival),
        model: 1,
        run: Time::from_secs(5),
        batch: None,
    });
    Trace {
        models: vec!["a".into(), "b".into()],
        requests: [batch].into_iter().chain(jobs).collect(),
    }
}

#[test]
fn several_workers_share_a_batch_by_their_speeds() {
    let (trace, cluster) = (
        batch_then_jobs(1200, 3, &[]),
        cluster(&[1.0, 2.0, 3.0, 0.5]),
    );
    let shared = replay(&trace, &cluster, &FASTEST).unwrap();
    let runs = shared
        .spans
        .iter()
        .filter(|it| it.activity == Activity::Run);
    let gpus: std::collections::BTreeSet<_> = runs.map(|span| span.gpu).collect();
    assert_eq!(Vec::from_iter(gpus), [0, 1, 2]);
    // A start and a load take 22 s, and then the three together take 200 s.
    assert!(
        (222..230).contains(&shared.totals[0].as_secs()),
        "{:?}",
        shared.totals
    );
    // In equal parts, the slowest takes 400 s.
    let split = replay(&trace, &cluster, &Strategy::PodPerJob).unwrap();
    assert_eq!(split.totals[0].as_secs_f64().round().to_string(), "422");
}

#[test]
fn a_job_gets_its_turn_while_a_batch_has_every_gpu_and_the_batch_then_goes_on() {
    // The batch's first turn lasts four times its 22 s of setup, and so ends at 110 s.
    for (arrival, latest_start) in [(30, 110 + 20), (500, 500 + 20)] {
        let trace = batch_then_jobs(2000, 2, &[arrival]);
        let replay = replay(&trace, &cluster(&[1.0, 1.0]), &FASTEST).unwrap();
        let load = replay.spans.iter().find(|span| span.model == 1).unwrap();
        assert!(
            (110.max(arrival)..=latest_start).contains(&load.from.as_secs()),
            "{load:?}"
        );
        assert!(
            replay.totals[0] < Time::from_secs(1050),
            "{:?}",
            replay.totals
        );
    }
}

#[test]
fn every_job_of_a_trace_with_batches_finishes_under_every_policy() {
    let mut trace = synthetic(300);
    for (nth, request) in (0..).zip(trace.requests.iter_mut().step_by(7)) {
        request.run *= 10;
        request.batch = Some(BatchSize {
            requests: 1 + nth * nth,
            parallelism: [1, 2, 8][usize::try_from(nth % 3).unwrap()],
        });
    }
    let policies = Policy::ALL.into_iter().filter(|&it| it != Policy::Custom);
    for strategy in policies.map(Strategy::Policy).chain([Strategy::PodPerJob]) {
        for idle_limit in [None, Some(Time::ZERO)] {
            let cluster = Cluster {
                idle_limit,
                ..cluster(&[1.0, 1.0, 2.0, 0.5])
            };
            let replay = replay(&trace, &cluster, &strategy).unwrap();
            assert!(!replay.totals.contains(&Time::ZERO), "{strategy:?}");
        }
    }
}
