//! State in a local directory.

use std::{
    fs::DirBuilder,
    ops::Bound,
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::{Arc, mpsc},
    thread,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message as _;
use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition};
use tokio::sync::oneshot;

use super::{Change, Kind, Mark, OpenJoin, Part, State};
use crate::{
    body::BodyHolder,
    error::{Confirmation, Error, Reason, Result},
    message::Manifest,
};

type Stored<T> = Result<T, Box<dyn std::error::Error>>;
type Commit = (Vec<Change>, oneshot::Sender<Result<()>>);

const DEFINITIONS: TableDefinition<(u8, &str), &[u8]> = TableDefinition::new("definitions");
const MARKS: TableDefinition<(&str, &str), (bool, i64)> = TableDefinition::new("marks");
const JOINS: TableDefinition<(&str, &str), &[u8]> = TableDefinition::new("joins");
const PARTS: TableDefinition<(&str, &str, &str), &[u8]> = TableDefinition::new("parts");

pub struct Local {
    database: Mutex<Option<Arc<Database>>>,
    writer: Mutex<Option<(mpsc::Sender<Commit>, thread::JoinHandle<()>)>>,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Reason::StoreUnavailable.because(format!("the state store failed: {cause}"))
}

fn write(database: &Database, changes: impl Iterator<Item = Change>) -> Stored<()> {
    let mut transaction = database.begin_write()?;
    transaction.set_quick_repair(true);
    {
        let mut definitions = transaction.open_table(DEFINITIONS)?;
        let mut marks = transaction.open_table(MARKS)?;
        let mut joins = transaction.open_table(JOINS)?;
        let mut parts = transaction.open_table(PARTS)?;
        for change in changes {
            match change {
                Change::Define { kind, name, value: Some(value) } => {
                    drop(definitions.insert((kind as u8, &*name), &*value)?)
                }
                Change::Define { kind, name, .. } => {
                    drop(definitions.remove((kind as u8, &*name))?)
                }
                Change::Mark { trigger, key, mark: Some(mark), expires } => {
                    drop(marks.insert((&*trigger, &*key), (mark == Mark::Completed, expires))?)
                }
                Change::Mark { trigger, key, .. } => drop(marks.remove((&*trigger, &*key))?),
                Change::Join { trigger, key, join, part } => {
                    joins.insert((&*trigger, &*key), &*join.encode_to_vec())?;
                    if let Some(part) = part {
                        parts.insert((&*trigger, &*key, &*part.source), &*part.encode_to_vec())?;
                    }
                }
                Change::CloseJoin { trigger, key } => {
                    joins.remove((&*trigger, &*key))?;
                    let next = format!("{key}\0");
                    parts
                        .retain_in((&*trigger, &*key, "")..(&*trigger, &*next, ""), |_, _| false)?;
                }
                Change::Forget { trigger } => {
                    marks.retain(|key, _| key.0 != &*trigger)?;
                    joins.retain(|key, _| key.0 != &*trigger)?;
                    parts.retain(|key, _| key.0 != &*trigger)?;
                }
            }
        }
    }
    Ok(transaction.commit()?)
}

impl Local {
    pub fn open(dir: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(failed)?;
        let database = Database::builder().set_cache_size(16 << 20).create(dir.join("state.redb"));
        let database = Arc::new(database.map_err(failed)?);
        write(&database, std::iter::empty()).map_err(failed)?;
        let (commits, queue) = mpsc::channel::<Commit>();
        let target = database.clone();
        let writer = thread::spawn(move || {
            while let Ok(first) = queue.recv() {
                let (changes, answers): (Vec<_>, Vec<_>) =
                    [first].into_iter().chain(queue.try_iter()).unzip();
                let result = write(&target, changes.into_iter().flatten()).map_err(failed);
                answers.into_iter().for_each(|answer| drop(answer.send(result.clone())));
            }
        });
        Ok(Self {
            database: Mutex::new(Some(database)),
            writer: Mutex::new(Some((commits, writer))),
        })
    }

    fn read<T>(&self, read: impl FnOnce(ReadTransaction) -> Stored<T>) -> Result<T> {
        let database = self.database.lock().clone().ok_or_else(Error::shutting_down)?;
        read(database.begin_read().map_err(failed)?).map_err(failed)
    }
}

#[async_trait]
impl BodyHolder for Local {
    async fn needs_body(&self, body: &str) -> Result<bool> {
        self.read(|view| {
            for row in view.open_table(PARTS)?.iter()? {
                let part = Part::decode(row?.1.value())?;
                if Manifest::of(&part.message).is_some_and(|manifest| manifest.body == body) {
                    return Ok(true);
                }
            }
            Ok(false)
        })
    }
}

#[async_trait]
impl State for Local {
    fn commit(&self, changes: Vec<Change>) -> Confirmation {
        let (answer, confirmation) = oneshot::channel();
        if let Some((commits, _)) = &*self.writer.lock() {
            let _ = commits.send((changes, answer));
        }
        Box::pin(async { confirmation.await.unwrap_or_else(|_| Err(Error::shutting_down())) })
    }

    async fn definitions(&self, kind: Kind) -> Result<Vec<(String, Bytes)>> {
        self.read(|view| {
            let table = view.open_table(DEFINITIONS)?;
            let rows = table.range((kind as u8, "")..(kind as u8 + 1, ""))?;
            rows.map(|row| {
                Ok(row.map(|(k, v)| (k.value().1.to_owned(), v.value().to_vec().into()))?)
            })
            .collect()
        })
    }

    async fn marks(&self, trigger: &str, keys: Vec<String>, now: i64) -> Result<Vec<Option<Mark>>> {
        self.read(|view| {
            let table = view.open_table(MARKS)?;
            keys.iter()
                .map(|key| {
                    let row = table
                        .get((trigger, &**key))?
                        .map(|row| row.value())
                        .filter(|row| row.1 > now);
                    Ok(row.map(|row| if row.0 { Mark::Completed } else { Mark::Started }))
                })
                .collect()
        })
    }

    async fn joins(&self, trigger: &str, keys: Vec<String>) -> Result<Vec<Option<OpenJoin>>> {
        self.read(|view| {
            let table = view.open_table(JOINS)?;
            keys.iter()
                .map(|key| {
                    Ok(table
                        .get((trigger, &**key))?
                        .map(|row| OpenJoin::decode(row.value()))
                        .transpose()?)
                })
                .collect()
        })
    }

    async fn parts(&self, trigger: &str, keys: Vec<String>) -> Result<Vec<Vec<Part>>> {
        self.read(|view| {
            let table = view.open_table(PARTS)?;
            keys.iter()
                .map(|key| {
                    let next = format!("{key}\0");
                    let rows = table.range((trigger, &**key, "")..(trigger, &*next, ""))?;
                    rows.map(|row| Ok(Part::decode(row?.1.value())?)).collect()
                })
                .collect()
        })
    }

    async fn list_joins(
        &self,
        trigger: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, OpenJoin)>> {
        self.read(|view| {
            let table = view.open_table(JOINS)?;
            let next = format!("{trigger}\0");
            let rows =
                table.range((Bound::Excluded((trigger, after)), Bound::Excluded((&*next, ""))))?;
            rows.take(limit)
                .map(|row| {
                    let (key, join) = row?;
                    Ok((key.value().1.to_owned(), OpenJoin::decode(join.value())?))
                })
                .collect()
        })
    }

    async fn expired_joins(&self, trigger: &str, now: i64, limit: usize) -> Result<Vec<String>> {
        let mut joins = self.list_joins(trigger, "", usize::MAX).await?;
        joins.retain(|(_, join)| join.expires.is_some_and(|expires| expires <= now));
        joins.sort_by_key(|(_, join)| join.expires);
        Ok(joins.into_iter().take(limit).map(|(key, _)| key).collect())
    }

    async fn close(&self) {
        let Some((commits, writer)) = self.writer.lock().take() else { return };
        drop(commits);
        let _ = tokio::task::spawn_blocking(|| writer.join()).await;
        self.database.lock().take();
    }
}
