//! Steps that only continue answers allocate nothing on the host, and a batch may shrink.

#![expect(unsafe_code, reason = "an allocator that counts")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::Path;

use anyhow::{Result, ensure};
use warmset_engine::{Device, Engine, LogitsProcessors, Request};

use crate::{answer, cases};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const SEQUENCES: usize = 32;
const STEADY_STEPS: usize = 6;

pub fn run(device: &Device, model: &Path) -> Result<()> {
    // After the steady steps, one answer ends at each.
    let request = |(seed, extra)| Request {
        temperature: 1.0,
        seed: Some(u64::from(seed)),
        logits_processors: LogitsProcessors {
            presence_penalty: 1.0,
            top_k: 40,
            ..LogitsProcessors::default()
        },
        ..cases::fixed_length(cases::prompt(seed, 1), STEADY_STEPS + 2 + extra)
    };
    let requests: Vec<_> = (0..).zip(0..SEQUENCES).map(request).collect();
    let mut engine = Engine::load(device, model)?;
    answer(&mut engine, &requests)?;

    for (id, request) in (0..).zip(requests) {
        engine.submit(id, request)?;
    }
    engine.step()?;
    let before = ALLOCATIONS.get();
    for _ in 0..STEADY_STEPS {
        engine.step()?;
    }
    let allocations = ALLOCATIONS.get() - before;
    ensure!(
        allocations == 0,
        "{STEADY_STEPS} steps made {allocations} allocations"
    );
    println!(
        "  ok  {STEADY_STEPS} steps of {SEQUENCES} answers with logits processors allocated nothing"
    );
    Ok(())
}
