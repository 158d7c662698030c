use warmset_core::Policy;
use warmset_placement::Time;
use warmset_placement::simulator::{
    Cluster, Hardware, Request, Strategy, Synthetic, Trace, replay,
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
