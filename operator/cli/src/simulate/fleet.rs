//! The value of `--gpus`.

use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use warmset_placement::simulator::Hardware;

use super::number;

const MAX_GPUS: usize = 10_000;

#[derive(Clone)]
pub struct Fleet(Vec<Group>);

#[derive(Clone)]
struct Group {
    count: usize,
    product: String,
    speed: f64,
    memory_bytes: Option<u64>,
}

impl Fleet {
    pub fn hardware(&self, default_memory_bytes: u64) -> Vec<Hardware> {
        let groups = self.0.iter().flat_map(|group| {
            let gpu = Hardware {
                product: group.product.clone(),
                speed: group.speed,
                memory_bytes: group.memory_bytes.unwrap_or(default_memory_bytes),
            };
            vec![gpu; group.count]
        });
        groups.collect()
    }
}

impl FromStr for Fleet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let groups: Vec<Group> = (text.split(',').map(str::parse).collect::<Result<_>>())
            .map_err(|error| format!("{error:#}"))?;
        if groups.iter().map(|group| group.count).sum::<usize>() > MAX_GPUS {
            return Err(format!("the most GPUs is {MAX_GPUS}"));
        }
        Ok(Self(groups))
    }
}

impl FromStr for Group {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (count, rest) = text.split_once('x').unwrap_or((text, "GPU"));
        let count = (count
            .trim()
            .parse()
            .ok()
            .filter(|n| (1..=MAX_GPUS).contains(n)))
        .with_context(|| format!("a group starts with a count from 1 to {MAX_GPUS}"))?;
        let mut parts = rest.split(':');
        let product = parts.next().unwrap_or_default().trim().to_owned();
        let speed = parts.next().map(|speed| number(speed, 0.01..=100.0));
        let memory = parts.next().map(gibibytes);
        ensure!(
            !product.is_empty() && parts.next().is_none(),
            "write a group as COUNTxNAME[:SPEED[:GIB]], as in 2xH100:2.5:80"
        );
        Ok(Self {
            count,
            product,
            speed: speed.transpose().context("the speed")?.unwrap_or(1.0),
            memory_bytes: memory.transpose().context("the memory")?,
        })
    }
}

/// A number of GiB, in bytes.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "it is in range"
)]
pub fn gibibytes(text: &str) -> Result<u64> {
    Ok((number(text, 0.001..=100_000.0)? * f64::from(1 << 30)) as u64)
}
