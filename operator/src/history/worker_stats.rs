//! How each GPU has fared with each batch. Like all history it is a hint: after a restart the next
//! reports teach it again.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use warmset_core::{Report, Stage};
use warmset_crds::InferenceTask;
use warmset_placement::ranges::{Member, Speed};

use super::turns;
use crate::meta::controller_uid;

#[derive(Default)]
pub struct WorkerStatistics {
    /// By the job's UID, and the GPU's name.
    all_stats: HashMap<String, BTreeMap<String, WorkerStats>>,
    /// The UID of the job whose task each GPU was last given.
    last_jobs: HashMap<String, String>,
}

/// One GPU's work on one batch.
#[derive(Default)]
pub struct WorkerStats {
    pub speed: Option<Speed>,
    /// When it last committed anything.
    pub advanced: Timestamp,
    /// When it was last given a range.
    pub served: Timestamp,
    /// Those of the last range that it was given.
    pub aged_levels: Option<u8>,
    /// When it came to the job from other work, and when it then began to answer.
    joined: Timestamp,
    ready: Option<Timestamp>,
    /// The numbers of the last task that it was given, and of the last that it finished.
    last_given: u32,
    last_finished: u32,
    /// When that one finished. It may have found its lines committed already, and not advanced.
    finished: Timestamp,
    /// For each of its tasks by number: the answers and the seconds that `speed` has taken in.
    measured: BTreeMap<u32, (u64, f64)>,
}

impl WorkerStatistics {
    pub fn of(&self, job_uid: &str) -> impl Iterator<Item = (&str, &WorkerStats)> {
        let all_stats = self.all_stats.get(job_uid).into_iter().flatten();
        all_stats.map(|(gpu, stats)| (gpu.as_str(), stats))
    }

    pub fn get(&self, job_uid: &str, gpu: &str) -> Option<&WorkerStats> {
        self.all_stats.get(job_uid)?.get(gpu)
    }

    /// When any worker last committed answers for the job.
    pub fn last_progress(&self, job_uid: &str) -> Option<Timestamp> {
        self.of(job_uid).map(|(_, stats)| stats.advanced).max()
    }

    /// When a worker on the task's GPUs last committed answers for the job.
    pub fn last_progress_on(&self, job_uid: &str, task: &InferenceTask) -> Option<Timestamp> {
        Some(self.get(job_uid, task.gpu())?.advanced)
    }

    /// The summed speed of the workers that have the job's live range tasks, each of which comes with
    /// the time when it was first seen.
    pub fn requests_per_second<'a>(
        &self,
        job_uid: &str,
        live_tasks: impl IntoIterator<Item = (&'a InferenceTask, Timestamp)>,
        now: Timestamp,
    ) -> f64 {
        let members = self.members(job_uid, live_tasks, now).into_values();
        let speeds = members.filter_map(|member| member.working_speed());
        speeds.map(Speed::per_second).sum()
    }

    /// The GPUs that have ranges of the job, by name.
    pub fn members<'a>(
        &self,
        job_uid: &str,
        live_tasks: impl IntoIterator<Item = (&'a InferenceTask, Timestamp)>,
        now: Timestamp,
    ) -> BTreeMap<&'a str, Member> {
        let mut members = BTreeMap::new();
        for (task, first_seen) in live_tasks {
            let Some(range) = task.range() else {
                continue;
            };
            let member = members.entry(task.gpu()).or_insert_with(|| {
                let stats = self.get(job_uid, task.gpu());
                let advanced = stats.map_or(first_seen, |stats| stats.advanced.max(first_seen));
                Member {
                    speed: stats.and_then(|stats| stats.speed),
                    silent_seconds: now.duration_since(advanced).as_secs_f64(),
                    ranges: Vec::new(),
                }
            });
            member.ranges.push((task.spec.attempt, range));
        }
        members
    }

    /// The GPUs that left their last range unfinished, and have been quiet for longer than another.
    /// They may be cut off, though nothing says so yet.
    pub fn silent(&self, job_uid: &str) -> impl Iterator<Item = &str> {
        let signs = (self.of(job_uid)).map(|(_, stats)| stats.advanced.max(stats.finished));
        let latest = signs.max();
        let is_silent = move |stats: &WorkerStats| {
            stats.last_given > stats.last_finished && Some(stats.advanced) < latest
        };
        (self.of(job_uid)).filter_map(move |(gpu, stats)| is_silent(stats).then_some(gpu))
    }

    pub fn task_seen(&mut self, task: &InferenceTask, is_new: bool, now: Timestamp) {
        let Some(job) = controller_uid(task).filter(|_| !task.is_prefetch()) else {
            return;
        };
        let (gpu, last_jobs) = (task.gpu().to_owned(), &mut self.last_jobs);
        let comes_over = is_new && last_jobs.insert(gpu.clone(), job.into()) != Some(job.into());
        if task.range().is_none() {
            return;
        }
        let all_stats = self.all_stats.entry(job.to_owned()).or_default();
        let is_first = !all_stats.contains_key(&gpu);
        let stats = all_stats.entry(gpu).or_default();
        if is_first || comes_over {
            (stats.joined, stats.ready) = (now, None);
        }
        if is_first || is_new {
            (stats.served, stats.aged_levels) = (now, task.spec.aged_levels);
        }
        stats.last_given = stats.last_given.max(task.spec.attempt);
        if let Some(report) = task.status.clone().map(Report::bounded) {
            stats.heard(task.spec.attempt, &report, now);
        }
    }

    pub fn task_gone(&mut self, task: &InferenceTask) {
        let all_stats = controller_uid(task).and_then(|job| self.all_stats.get_mut(job));
        if let Some(stats) = all_stats.and_then(|all_stats| all_stats.get_mut(task.gpu())) {
            stats.measured.remove(&task.spec.attempt);
        }
    }

    pub fn gpu_gone(&mut self, gpu: &str) {
        self.last_jobs.remove(gpu);
    }

    pub fn forget_before(&mut self, oldest: Timestamp) {
        self.all_stats.retain(|_, all_stats| {
            all_stats.retain(|_, stats| stats.served.max(stats.advanced) > oldest);
            !all_stats.is_empty()
        });
    }
}

impl WorkerStats {
    /// Until when no other job is let in.
    pub fn turn_end(&self) -> Timestamp {
        turns::end(self.joined, self.ready)
    }

    fn heard(&mut self, task: u32, report: &Report, now: Timestamp) {
        if report.stage != Stage::Loading {
            self.ready.get_or_insert(now);
        }
        if report.is_finished() && task > self.last_finished {
            (self.last_finished, self.finished) = (task, now);
        }
        let (Some(batch), Some(seconds)) = (&report.batch, report.run_seconds()) else {
            return;
        };
        let answers = report.requests.done().saturating_sub(batch.skipped);
        let before = self.measured.entry(task).or_default();
        let new_answers = answers.saturating_sub(before.0);
        if let Some(latest) = Speed::measured(new_answers, seconds - before.1, batch.concurrency) {
            self.speed = Some(self.speed.map_or(latest, |speed| speed.followed_by(latest)));
            (*before, self.advanced) = ((answers, seconds), now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_silent_beside_one_that_only_found_its_lines_committed() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let stats = |last_given, advanced| WorkerStats {
            advanced: at(advanced),
            last_given,
            ..WorkerStats::default()
        };
        let (cut_off, mut relief) = (stats(1, 20), stats(2, 10));
        let nothing_new = Report {
            stage: Stage::Finished,
            ..Report::default()
        };
        relief.heard(2, &nothing_new, at(30));

        let mut worker_stats = WorkerStatistics::default();
        let all_stats = [("a.0".to_owned(), cut_off), ("b.0".to_owned(), relief)];
        worker_stats
            .all_stats
            .insert("job".to_owned(), all_stats.into());
        assert_eq!(worker_stats.silent("job").collect::<Vec<_>>(), ["a.0"]);
    }
}
