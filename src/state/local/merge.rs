//! Keeps history's runs few and drops what has expired, in steps of bounded size.

use std::ops::Range;

use redb::WriteTransaction;

use super::{
    database::Catalog,
    disk::Stored,
    runs::{self, BLOCKS, Digest, Entry, FILTERS, Run},
};

/// This many runs of like size become one.
const FAN_IN: usize = 4;
/// Tests take small steps, so that small merges are interrupted too.
const STEP_BLOCKS: u64 = if cfg!(test) { 2 } else { 1024 };
/// The blocks whose entries are in memory at once.
const SLICE_BLOCKS: u64 = 72;
const SWEEP_ROWS: usize = 2 * STEP_BLOCKS as usize;

/// Neighbouring runs on their way into one. Until it is whole, the new run is listed as garbage,
/// so a crash leaves nothing behind.
pub struct Merge {
    trigger: String,
    inputs: Vec<Run>,
    output: Option<Run>,
    next_block: u64,
}

fn entries<'a>(runs: impl IntoIterator<Item = &'a Run>) -> u64 {
    runs.into_iter().map(|run| run.entries).sum()
}

/// Which runs are worth merging.
fn choose(runs: &[Run], now: i64) -> Option<Range<usize>> {
    let expired = |run: &&Run| run.expires <= now;
    if runs.first().filter(expired).is_some() {
        return None;
    }
    // Expired runs can only go together with the older ones, whose entries they may hide.
    let mostly_expired = (1..=runs.len()).rev().find(|&end| {
        runs[end - 1].expires <= now
            && 2 * entries(runs[..end].iter().filter(expired)) >= entries(&runs[..end])
    });
    if let Some(end) = mostly_expired {
        return Some(0..end);
    }
    let outgrown = |&start: &usize| 5 * runs[start].entries <= 2 * entries(&runs[start + 1..]);
    (0..runs.len().saturating_sub(FAN_IN - 1)).find(outgrown).map(|start| start..runs.len())
}

impl Merge {
    pub fn plan(catalog: &Catalog, now: i64) -> Option<Self> {
        let choices = catalog.histories.iter().filter_map(|(trigger, history)| {
            Some((trigger, &history.runs[choose(&history.runs, now)?]))
        });
        let (trigger, inputs) = choices.max_by_key(|(_, inputs)| inputs.len())?;
        Some(Self {
            trigger: trigger.clone(),
            inputs: inputs.to_vec(),
            output: None,
            next_block: 0,
        })
    }

    /// The id of the run that it is building.
    pub fn output(&self) -> Option<u64> {
        self.output.map(|run| run.id)
    }

    /// False once an input has expired or been forgotten.
    pub fn applies_to(&self, catalog: &Catalog) -> bool {
        self.position(catalog).is_some()
    }

    fn position(&self, catalog: &Catalog) -> Option<usize> {
        catalog.runs(&self.trigger).windows(self.inputs.len()).position(|runs| runs == self.inputs)
    }

    /// Writes some blocks, and returns what is left to do.
    pub fn step(
        mut self,
        transaction: &WriteTransaction,
        catalog: &mut Catalog,
        now: i64,
    ) -> Stored<Option<Self>> {
        let Some(position) = self.position(catalog) else { return Ok(None) };
        let mut output = self.output.unwrap_or_else(|| {
            let run = Run::new(catalog.new_id(), entries(&self.inputs));
            catalog.garbage.push(run.id);
            run
        });
        let end = output.blocks.min(self.next_block + STEP_BLOCKS);
        while self.next_block < end {
            let slice = self.next_block..end.min(self.next_block + SLICE_BLOCKS);
            let mut entries = self.read(transaction, &output, &slice)?;
            runs::drop_expired(&mut entries, &catalog.runs(&self.trigger)[..position], now);
            self.next_block = slice.end;
            output.write(transaction, slice, &entries)?;
        }
        if end < output.blocks {
            return Ok(Some(Self { output: Some(output), ..self }));
        }
        catalog.garbage.retain(|&id| id != output.id);
        catalog.garbage.extend(self.inputs.iter().map(|run| run.id));
        let history = catalog.histories.entry(self.trigger).or_default();
        history.runs.splice(position..position + self.inputs.len(), [output]);
        Ok(None)
    }

    /// The newest entry of each digest that belongs in `blocks` of `output`, in order.
    fn read(
        &self,
        transaction: &WriteTransaction,
        output: &Run,
        blocks: &Range<u64>,
    ) -> Stored<Vec<Entry>> {
        let table = transaction.open_table(BLOCKS)?;
        let edge = |block: u64| {
            let high = (u128::from(block) << 64) / u128::from(output.blocks);
            Digest(high.try_into().unwrap_or(u64::MAX), 0)
        };
        let mut merged = Vec::new();
        for input in self.inputs.iter().rev() {
            for block in input.block_of(edge(blocks.start))..=input.block_of(edge(blocks.end)) {
                input.read(&table, block, |entries| {
                    let entries = entries.iter().map(runs::entry);
                    merged
                        .extend(entries.filter(|entry| blocks.contains(&output.block_of(entry.0))));
                })?;
            }
        }
        // The sort is stable, so the newest of equals stays first.
        merged.sort_by_key(|entry| entry.0);
        merged.dedup_by_key(|entry| entry.0);
        Ok(merged)
    }
}

/// Whether [`sweep`] has anything to do.
pub fn has_garbage(catalog: &Catalog, building: Option<u64>, now: i64) -> bool {
    let mut oldest = catalog.histories.values().filter_map(|history| history.runs.first());
    catalog.garbage.iter().any(|&id| Some(id) != building) || oldest.any(|run| run.expires <= now)
}

/// Retires each trigger's oldest runs if they have expired, and frees some blocks of retired runs.
pub fn sweep(
    transaction: &WriteTransaction,
    catalog: &mut Catalog,
    building: Option<u64>,
    now: i64,
) -> Stored<()> {
    for history in catalog.histories.values_mut() {
        let expired = history.runs.iter().take_while(|run| run.expires <= now).count();
        catalog.garbage.extend(history.runs.drain(..expired).map(|run| run.id));
    }
    let mut allowance = SWEEP_ROWS;
    while let Some(index) = catalog.garbage.iter().position(|&id| Some(id) != building) {
        let id = catalog.garbage[index];
        for table in [BLOCKS, FILTERS] {
            let mut table = transaction.open_table(table)?;
            for row in table.extract_if((id, 0)..(id + 1, 0), |_, _| true)?.take(allowance) {
                row?;
                allowance -= 1;
            }
        }
        if allowance == 0 {
            break;
        }
        catalog.garbage.remove(index);
    }
    Ok(())
}
