//! How long loads and runs take.

use warmset_core::Tier;

/// A mean follows about this many of the latest samples.
const WINDOW: u32 = 8;

#[derive(Clone, Copy, Debug, Default)]
pub struct Mean {
    value: f64,
    samples: u32,
}

impl Mean {
    /// A report comes from a tenant's process, so a sample that is no duration is dropped.
    pub fn add(&mut self, sample: f64) {
        if (0.0..1e12).contains(&sample) {
            self.samples = (self.samples + 1).min(WINDOW);
            self.value += (sample - self.value) / f64::from(self.samples);
        }
    }

    pub fn get(self) -> Option<f64> {
        (self.samples > 0).then_some(self.value)
    }
}

/// Where a load starts from, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Host,
    Disk,
    Hub,
}

impl Source {
    pub fn of(tier: Option<Tier>) -> Self {
        match tier {
            Some(Tier::Gpu | Tier::Host) => Self::Host,
            Some(Tier::Disk) => Self::Disk,
            None => Self::Hub,
        }
    }

    /// Taken until a load has been seen. Their ratios also carry one source's time to another.
    pub fn assumed_seconds(self) -> f64 {
        match self {
            Self::Host => 1.0,
            Self::Disk => 10.0,
            Self::Hub => 20.0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    loads: [Mean; 3],
    run_seconds: Mean,
    run_size: Mean,
}

impl Timing {
    pub fn loaded(&mut self, source: Source, seconds: f64) {
        self.loads[source as usize].add(seconds);
    }

    pub fn ran(&mut self, size: u64, seconds: f64) {
        self.run_seconds.add(seconds);
        self.run_size.add(size as f64);
    }

    pub fn load_seconds(&self, source: Source) -> Option<f64> {
        [source, Source::Disk, Source::Hub]
            .into_iter()
            .find_map(|seen| {
                let seconds = self.loads[seen as usize].get()?;
                // A download is slower than a load from disk, but nothing says by how much.
                let ratio = source.assumed_seconds() / seen.assumed_seconds();
                Some(if source == Source::Disk {
                    seconds
                } else {
                    seconds * ratio
                })
            })
    }

    /// For a job of this size, or for a usual one.
    pub fn run_seconds(&self, size: Option<u64>) -> Option<f64> {
        let usual = self.run_size.get()?;
        Some(self.run_seconds.get()? * size.map_or(1.0, |size| size as f64 / usual))
    }
}
