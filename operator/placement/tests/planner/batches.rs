//! A batch's first ranges, its later ones, and the turns that it gives other jobs.

use warmset_core::Policy::{Fastest, LeastLoaded};
use warmset_core::Range;
use warmset_placement::{
    Batch, Demand, Gpu, Job, Learner, Member, Outcome, Plan, Speed, Time, plan,
};

use crate::builders::{LLAMA, NOW, empty, holding, job, outcomes, running, snapshot};

const LATER: Time = Time::from_secs(NOW.as_secs() + 30);

fn batch(parallelism: usize, members: Vec<Member>) -> Job<'static> {
    let batch = Batch {
        requests: 10_000,
        parallelism,
        members,
        ..Batch::default()
    };
    Job {
        demand: Demand::Ranges(batch.into()),
        ..job(Fastest)
    }
}

/// The first GPU's worker, which answers ten requests a second and has this many ranges of 100.
fn member(ranges: u32, turn_end: Time) -> Member {
    let range = |nth: u64| Range {
        first: nth * 100,
        end: (nth + 1) * 100,
    };
    Member {
        gpus: vec![0],
        speed: Speed::measured(100, 10.0, 1),
        ranges: (0..ranges)
            .map(|nth| (nth + 1, range(nth.into())))
            .collect(),
        is_generating: ranges > 0,
        has_just_succeeded: ranges == 0,
        turn_end,
        ..Member::default()
    }
}

fn warm(tasks: u32) -> Gpu<'static> {
    (0..tasks).fold(holding("warm", "a", &[&LLAMA]), |gpu, _| {
        running(gpu, "a", &LLAMA)
    })
}

fn other() -> Job<'static> {
    Job {
        namespace: "b",
        ..job(Fastest)
    }
}

/// Each range that the plan assigns: its GPU, its first request and its end.
fn ranges(plan: &Plan) -> Vec<(usize, u64, u64)> {
    let assigned = plan.decisions.iter().filter_map(|it| match &it.outcome {
        Outcome::Place(to) => to.range.map(|range| (to.gpus[0], range.first, range.end)),
        _ => None,
    });
    assigned.collect()
}

#[test]
fn a_batch_takes_idle_gpus_up_to_its_parallelism_and_each_gets_a_range_of_its_own() {
    let (gpus, learner) = (["0", "1", "2"].map(empty), Learner::default());
    for (parallelism, workers, vacancies) in [(2, 2, 0), (5, 3, 2)] {
        let snapshot = snapshot(&gpus, &[batch(parallelism, Vec::new())]);
        let plan = plan(&snapshot, &learner, NOW);
        assert_eq!(
            ranges(&plan),
            [(0, 0, 32), (1, 32, 64), (2, 64, 96)][..workers]
        );
        assert_eq!(plan.vacancies, [vacancies]);
    }
}

#[test]
fn a_worker_is_given_a_range_ahead_until_its_turn_ends_while_another_job_waits() {
    let learner = Learner::default();
    for (turn_end, expected, replan_at) in
        [(LATER, &[(0, 100, 200)][..], Some(LATER)), (NOW, &[], None)]
    {
        let snapshot = snapshot(&[warm(1)], &[batch(1, vec![member(1, turn_end)]), other()]);
        let plan = plan(&snapshot, &learner, NOW);
        assert_eq!((&ranges(&plan)[..], plan.replan_at), (expected, replan_at));
    }
}

#[test]
fn a_queued_range_is_recalled_for_a_job_whose_turn_has_come() {
    for (is_recallable, recall) in [(true, Some(0)), (false, None)] {
        let mut snapshot = snapshot(&[warm(2)], &[batch(1, vec![member(2, NOW)]), other()]);
        snapshot.gpus[0].tasks[1].is_recallable = is_recallable;
        assert_eq!(plan(&snapshot, &Learner::default(), NOW).recall, recall);
    }
}

#[test]
fn a_worker_that_runs_out_of_ranges_keeps_its_gpu_for_the_rest_of_its_turn() {
    let busy = "0 of 1 GPUs can take the job: 1 busy";
    for (turn_end, expected) in [(LATER, [busy, "warm"]), (NOW, ["warm", busy])] {
        let mut snapshot = snapshot(&[warm(0)], &[other(), batch(1, vec![member(0, turn_end)])]);
        snapshot.last_served.insert("a", NOW);
        assert_eq!(outcomes(&snapshot, &Learner::default()), expected);
    }
}

#[test]
fn a_plan_stops_when_its_budget_is_spent() {
    let (mut snapshot, learner) = (
        snapshot(&["0", "1", "2"].map(empty), &vec![job(LeastLoaded); 4]),
        Learner::default(),
    );
    for (max_actions, decisions, is_complete) in [(2, 2, false), (5, 4, true)] {
        snapshot.max_actions = Some(max_actions);
        let plan = plan(&snapshot, &learner, NOW);
        assert_eq!(
            (plan.decisions.len(), plan.is_complete),
            (decisions, is_complete)
        );
    }
}
