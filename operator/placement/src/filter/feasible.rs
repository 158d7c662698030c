//! The GPUs that pass a job's filters, worked out once for all the jobs with the same filters.

use std::cmp::Reverse;
use std::rc::Rc;

use foldhash::HashMap;
use warmset_core::{Footprint, ModelKey};

use super::checks::Filter;
use super::obstacle::{Obstacle, Shortfall, Tally};
use super::quota::Allowance;
use crate::snapshot::{Gpu, Job, QuotaResource, Resources, Snapshot, Worker};

/// Bounds a cycle's memory, however many jobs have filters of their own.
const MAX_CACHED_GPUS: usize = 1 << 20;

/// A namespace, and which of its quotas it has filled.
type FilledQuotas<'a> = (&'a str, [bool; QuotaResource::ALL.len()]);

#[derive(Default)]
pub struct FeasibleSets<'a> {
    cache: HashMap<(Filter<'a>, Option<FilledQuotas<'a>>), Feasible<'a>>,
    cached_gpus: usize,
    by_name: Option<HashMap<&'a str, usize>>,
}

pub struct Feasible<'a> {
    /// Largest first, so that those which a model fits are a prefix.
    pub gpus: Vec<usize>,
    /// For a job that needs several GPUs: the same ones, as [`groups`] that each have enough.
    pub groups: Rc<[Vec<usize>]>,
    /// The GPUs that count as smaller than they are, because too few of their group are as large.
    capped_bytes: HashMap<usize, u64>,
    /// Whether any that has been waited for is reserved for a job that needs several.
    pub has_reserved: bool,
    /// The length of a prefix that is known to have no GPU left in this cycle. It only grows, which
    /// is what makes a blocked queue cheap.
    pub exhausted: usize,
    /// Likewise, the prefixes that jobs with no worker, and batches that want one more, wait for.
    pub awaited: [usize; 2],
    /// The warm GPU with a full queue that `Residency` makes a namespace's model wait for.
    pub behind: HashMap<(&'a str, &'a ModelKey), usize>,
    /// The positions of those that are idle but for a worker that is stopping.
    stopping: Vec<usize>,
    ruled_out: Tally,
    /// The share of their memory that is in use. CPU slots have none.
    pub used_share: f64,
}

impl<'a> FeasibleSets<'a> {
    pub fn of(&mut self, snapshot: &Snapshot<'a>, job: &Job<'a>) -> &mut Feasible<'a> {
        self.within(snapshot, job, None)
    }

    /// The same, less the GPUs that the job's namespace has no quota left for.
    pub fn within(
        &mut self,
        snapshot: &Snapshot<'a>,
        job: &Job<'a>,
        allowance: Option<Allowance>,
    ) -> &mut Feasible<'a> {
        let quotas = allowance.map(|it| (job.namespace, it.is_full));
        self.find(snapshot, (Filter::of(job), quotas), allowance)
    }

    /// The GPUs that the job could use if no worker had its PVCs mounted.
    pub fn with_pvcs_freed(&mut self, snapshot: &Snapshot<'a>, job: &Job<'a>) -> &Feasible<'a> {
        self.find(snapshot, (Filter::with_pvcs_freed(job), None), None)
    }

    fn find(
        &mut self,
        snapshot: &Snapshot<'a>,
        key: (Filter<'a>, Option<FilledQuotas<'a>>),
        allowance: Option<Allowance>,
    ) -> &mut Feasible<'a> {
        if self.cached_gpus > MAX_CACHED_GPUS {
            self.cache.clear();
            self.cached_gpus = 0;
        }
        self.cache.entry(key).or_insert_with_key(|(filter, _)| {
            let check_node = |node: usize| filter.check_node(&snapshot.nodes[node]);
            let feasible = if filter.pins.is_empty() {
                let by_node: Vec<_> = (0..snapshot.nodes.len()).map(check_node).collect();
                let gpus = (0..snapshot.gpus.len()).collect();
                Feasible::new(snapshot, gpus, filter, allowance, |node| by_node[node])
            } else {
                let names = snapshot.gpus.iter().map(|gpu| gpu.name);
                let by_name = (self.by_name).get_or_insert_with(|| names.zip(0..).collect());
                let known = filter
                    .pins
                    .iter()
                    .filter_map(|pin| by_name.get(pin.as_str()));
                let mut gpus: Vec<_> = known.copied().collect();
                gpus.sort_unstable();
                gpus.dedup();
                Feasible::new(snapshot, gpus, filter, allowance, check_node)
            };
            self.cached_gpus += feasible.gpus.len();
            feasible
        })
    }
}

impl Feasible<'_> {
    fn new(
        snapshot: &Snapshot,
        mut gpus: Vec<usize>,
        filter: &Filter,
        allowance: Option<Allowance>,
        check_node: impl Fn(usize) -> Option<Obstacle>,
    ) -> Self {
        let mut ruled_out = Tally::default();
        ruled_out.add(Obstacle::NotPinned, snapshot.gpus.len() - gpus.len());
        ruled_out.gpus_per_worker = filter.gpus_per_worker;
        let node_rooms = (filter.gpus_per_worker > 1).then(|| node_rooms(snapshot));
        gpus.retain(|&index| {
            let gpu = &snapshot.gpus[index];
            let node = &snapshot.nodes[gpu.node];
            let is_past_quota = allowance.is_some_and(|it| !it.allows(index, gpu));
            let room = (node_rooms.as_ref()).map_or_else(|| gpu.room(node), |it| it[gpu.node]);
            let obstacles = [
                check_node(gpu.node),
                filter.check_gpu(gpu),
                gpu.obstacle(node),
                (!filter.requests.fits_in(room)).then_some(Obstacle::NodeFull),
                is_past_quota.then_some(Obstacle::NeedsNewWorker),
            ];
            let obstacle = obstacles.into_iter().flatten().min();
            obstacle.inspect(|&o| ruled_out.add(o, 1)).is_none()
        });
        let (mut sets, mut capped_bytes) = (Vec::new(), HashMap::default());
        if filter.gpus_per_worker > 1 {
            sets = groups(snapshot, gpus.iter().copied());
            sets.retain(|group| group.len() >= filter.gpus_per_worker);
            let passed = std::mem::replace(&mut gpus, sets.concat()).len();
            ruled_out.add(Obstacle::TooFewGpus, passed - gpus.len());
            capped_bytes = cap_bytes(snapshot, &sets, filter.gpus_per_worker);
        }
        gpus.shrink_to_fit();
        gpus.sort_by_key(|&index| Reverse(bytes(snapshot, &capped_bytes, index)));
        let stopping =
            (0..gpus.len()).filter(|&position| is_stopping(&snapshot.gpus[gpus[position]]));
        let memories = gpus.iter().filter_map(|&gpu| snapshot.gpus[gpu].memory);
        let (used, total) = memories.fold((0.0, 0.0), |(used, total), memory| {
            let used_bytes = memory.total_bytes.saturating_sub(memory.free_bytes);
            (used + used_bytes as f64, total + memory.total_bytes as f64)
        });
        Self {
            used_share: used / f64::max(total, 1.0),
            stopping: stopping.collect(),
            gpus,
            groups: sets.into(),
            capped_bytes,
            has_reserved: false,
            exhausted: 0,
            awaited: [0; 2],
            behind: HashMap::default(),
            ruled_out,
        }
    }

    /// The memory that a worker which has this GPU can count on in each of its GPUs.
    pub fn bytes(&self, snapshot: &Snapshot, gpu: usize) -> u64 {
        bytes(snapshot, &self.capped_bytes, gpu)
    }

    /// Whether the job's pins, or the cluster, name any GPU at all.
    pub fn names_a_gpu(&self) -> bool {
        !self.gpus.is_empty() || self.ruled_out.total() > self.ruled_out.count(Obstacle::NotPinned)
    }

    /// How many of the GPUs the model fits. One that nobody has measured is ruled out nowhere.
    pub fn fitting(&self, snapshot: &Snapshot, footprint: Option<&Footprint>) -> usize {
        let Some(footprint) = footprint else {
            return self.gpus.len();
        };
        (self.gpus).partition_point(|&index| footprint.fits(self.bytes(snapshot, index)))
    }

    /// How many of the GPUs leave no more of the model than the job's pod can hold.
    pub fn usable_by_offloading(
        &self,
        snapshot: &Snapshot,
        job: &Job,
        footprint: Option<&Footprint>,
    ) -> usize {
        let (Some(footprint), Some(most)) = (footprint, job.max_offload_bytes) else {
            return 0;
        };
        let offload_bytes = |index: usize| footprint.offload_bytes(self.bytes(snapshot, index));
        let most = most / job.gpu_count() as u64;
        (self.gpus).partition_point(|&index| offload_bytes(index) <= most)
    }

    /// Counts every GPU under its obstacle, for a job that has found none free. `avoided` are those
    /// that it fits, but passes over because its model ran out of memory there.
    pub fn tally(
        &self,
        snapshot: &Snapshot,
        footprint: Option<&Footprint>,
        avoided: &[usize],
    ) -> Tally {
        let fitting = self.fitting(snapshot, footprint);
        let stopping = (self.stopping).partition_point(|&position| position < fitting)
            - (avoided
                .iter()
                .filter(|&&gpu| is_stopping(&snapshot.gpus[gpu])))
            .count();
        let mut tally = self.ruled_out;
        tally.add(Obstacle::TooSmall, self.gpus.len() - fitting);
        tally.add(Obstacle::RecentOom, avoided.len());
        tally.add(Obstacle::WorkerStopping, stopping);
        tally.has_reserved = self.has_reserved;
        let busy = if self.groups.is_empty() {
            Obstacle::Busy
        } else {
            Obstacle::TooFewFree
        };
        tally.add(busy, fitting - avoided.len() - stopping);
        if let (0, Some(&footprint), Some(&largest)) = (fitting, footprint, self.gpus.first()) {
            tally.shortfall = Some(Shortfall {
                footprint,
                largest_bytes: self.bytes(snapshot, largest),
            });
        }
        tally
    }
}

fn is_stopping(gpu: &Gpu) -> bool {
    gpu.worker == Worker::Unavailable && gpu.tasks.is_empty()
}

/// Sorts GPUs into those that one worker could hold together, which are of one node and one product.
pub fn groups(snapshot: &Snapshot, gpus: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
    let key = |&gpu: &usize| (snapshot.gpus[gpu].node, snapshot.gpus[gpu].product);
    let mut gpus: Vec<_> = gpus.collect();
    gpus.sort_by_key(key);
    (gpus.chunk_by(|a, b| key(a) == key(b)).map(Vec::from)).collect()
}

/// As [`Feasible::capped_bytes`].
fn cap_bytes(
    snapshot: &Snapshot,
    groups: &[Vec<usize>],
    gpus_per_worker: usize,
) -> HashMap<usize, u64> {
    let mut capped = HashMap::default();
    for group in groups {
        let sized = group
            .iter()
            .map(|&gpu| (snapshot.gpus[gpu].usable_bytes(), gpu));
        let mut sized: Vec<_> = sized.collect();
        sized.sort_unstable_by_key(|&it| Reverse(it));
        let (most, _) = sized[gpus_per_worker - 1];
        let larger = sized.into_iter().take_while(|&(bytes, _)| bytes > most);
        capped.extend(larger.map(|(_, gpu)| (gpu, most)));
    }
    capped
}

fn bytes(snapshot: &Snapshot, capped_bytes: &HashMap<usize, u64>, gpu: usize) -> u64 {
    (capped_bytes.get(&gpu).copied()).unwrap_or_else(|| snapshot.gpus[gpu].usable_bytes())
}

/// What each node would have free if it had no worker.
fn node_rooms(snapshot: &Snapshot) -> Vec<Resources> {
    let free = snapshot.nodes.iter().map(|node| node.free);
    let mut rooms: Vec<_> = free.map(|it| it.unwrap_or(Resources::UNLIMITED)).collect();
    for (index, gpu) in snapshot.gpus.iter().enumerate() {
        if gpu.members.first().is_none_or(|&first| first == index) {
            rooms[gpu.node] = rooms[gpu.node].plus(gpu.worker_size);
        }
    }
    rooms
}
