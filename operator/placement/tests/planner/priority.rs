use warmset_core::Policy::{Fastest, LeastLoaded, RoundRobin};
use warmset_core::Priority::{self, Background, Critical, High, Low, Normal};
use warmset_placement::{Gpu, Job, Learner, Outcome, Time, plan};

use crate::builders::{
    LLAMA, NOW, QWEN, empty, holding, job, measured, outcomes, running, sized, snapshot,
};

const STEP: Time = Time::from_mins(5);

fn at(priority: Priority) -> Job<'static> {
    Job {
        priority,
        ..job(Fastest)
    }
}

fn aged(priority: Priority, steps: u32) -> Job<'static> {
    Job {
        created: NOW.saturating_sub(STEP * steps),
        ..at(priority)
    }
}

/// It has run a task of [`QWEN`] for so long.
fn busy<'a>(gpu: Gpu<'a>, namespace: &'a str, priority: Priority, seconds: u64) -> Gpu<'a> {
    let mut gpu = running(gpu, namespace, &QWEN);
    let task = gpu.tasks.last_mut().unwrap();
    task.priority = Some(priority);
    task.since = NOW.saturating_sub(Time::from_secs(seconds));
    gpu
}

fn taken(gpus: &[Gpu], jobs: &[Job]) -> Vec<String> {
    outcomes(&snapshot(gpus, jobs), &measured(20))
}

/// The jobs in the order in which a fleet with a GPU for each places them.
fn order(jobs: &[Job]) -> Vec<usize> {
    let mut snapshot = snapshot(&vec![empty("gpu"); jobs.len()], jobs);
    for job in &mut snapshot.jobs {
        job.policy = LeastLoaded;
    }
    snapshot.ageing = STEP;
    let learner = Learner::default();
    let decisions = plan(&snapshot, &learner, NOW).decisions.into_iter();
    let placed = decisions.filter(|decision| matches!(decision.outcome, Outcome::Place(_)));
    placed.map(|decision| decision.job).collect()
}

#[test]
fn the_highest_priority_goes_first() {
    assert_eq!(order(&Priority::ALL.map(at)), [4, 3, 2, 1, 0]);
}

#[test]
fn a_job_passes_a_level_for_each_step_that_it_has_waited() {
    assert_eq!(order(&[aged(Low, 1), at(High), at(Normal)]), [1, 0, 2]);
    assert_eq!(order(&[aged(Background, 4), at(Critical)]), [0, 1]);
}

#[test]
fn only_one_job_of_an_old_backlog_passes_the_higher_ones() {
    let jobs = [aged(Low, 9), aged(Low, 8), aged(Low, 7), at(Normal)];
    assert_eq!(order(&jobs), [0, 3, 1, 2]);
}

#[test]
fn a_namespace_that_is_served_at_one_priority_falls_back_at_the_others() {
    let other = Job {
        namespace: "b",
        ..at(Normal)
    };
    assert_eq!(order(&[at(High), at(Normal), other]), [0, 2, 1]);
}

#[test]
fn ageing_gives_no_right_to_preempt() {
    let mut snapshot = snapshot(&[busy(empty("gpu"), "a", Low, 0)], &[aged(Normal, 9)]);
    snapshot.ageing = STEP;
    assert!(outcomes(&snapshot, &measured(20))[0].ends_with("1 busy"));
}

#[test]
fn victims_go_by_priority_and_then_by_what_stopping_them_costs() {
    let gpus = [
        busy(empty("foreign"), "b", Background, 0),
        busy(holding("higher", "a", &[&LLAMA]), "a", Low, 0),
        busy(holding("long", "a", &[&LLAMA]), "a", Background, 600),
        busy(empty("cold"), "a", Background, 1),
        busy(holding("warm", "a", &[&LLAMA]), "a", Background, 1),
    ];
    let found = taken(&gpus, &[Critical; 6].map(at));
    assert_eq!(found[..5], ["warm", "cold", "foreign", "long", "higher"]);
    assert!(found[5].ends_with("5 busy"));
}

#[test]
fn no_victim_is_taken_when_an_idle_gpu_is_chosen_or_where_the_job_does_not_fit() {
    let warm = busy(holding("warm", "a", &[&LLAMA]), "a", Background, 600);
    assert_eq!(taken(&[warm, empty("idle")], &[at(Critical)]), ["idle"]);

    let small = busy(sized(empty("small"), 16), "a", Background, 0);
    let large = busy(empty("large"), "a", Normal, 0);
    assert_eq!(taken(&[small, large], &[at(Critical)]), ["large"]);
}

#[test]
fn one_task_that_is_too_high_shields_its_whole_gpu() {
    let gpu = busy(busy(empty("gpu"), "a", Background, 0), "a", High, 0);
    assert!(taken(&[gpu], &[at(Critical)])[0].ends_with("1 busy"));
}

#[test]
fn a_job_whose_policy_prefers_a_busy_gpu_preempts_in_place_of_waiting() {
    let warm = holding("warm", "a", &[&LLAMA, &QWEN]);
    let gpus = [busy(warm, "a", Low, 0), empty("idle")];
    for policy in [Fastest, RoundRobin] {
        let job = Job {
            policy,
            ..at(Critical)
        };
        let (snapshot, learner) = (snapshot(&gpus, &[job]), measured(20));
        let outcome = plan(&snapshot, &learner, NOW).decisions.remove(0).outcome;
        let Outcome::Place(assignment) = outcome else {
            panic!("{outcome:?}");
        };
        assert!(assignment.to_string().contains("it preempts Low work"));
    }
}
