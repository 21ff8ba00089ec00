//! Writing a run's export, once every step has its result. Files are fetched only as they are needed,
//! which for layers that the destination has is not at all.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mlb_fetchers::{
    Destination, Error, Exported, Fetcher, ImageConfig, Layer, LayerKind, Memo, Stack, Supply,
};
use mlb_store::{BuildResult, Checkout, FileId, InputRef, Sealed, Tree, Use};
use parking_lot::Mutex;

use super::startability::check_host_tools;
use crate::error::Failure;
use crate::explain::Archive;
use crate::plan::layers::Export;
use crate::plan::{NodeId, Plan};
use crate::report::{Reporter, Status};
use crate::sandbox::layout;
use crate::scheduler::NodeState;
use crate::tiers::{Binding, CacheTiers, Content, PACKAGES_AT_ONCE, Reach, Subject, Upload};

/// What an attempt to export has come to.
pub(super) enum Attempt {
    Ended(Result<Exported, Failure>),
    /// Some layer's files are in no cache, so the run has to get them first.
    LacksFiles(Failure),
}

pub(super) struct Exporter<'a> {
    plan: &'a Plan,
    export: &'a Export,
    tiers: &'a CacheTiers<'a>,
    reporter: &'a Reporter<'a>,
    /// For each layer, its binding, and its files once they have been checked.
    layers: Vec<(&'a Binding, Mutex<Option<Checkout>>)>,
    lacks_files: AtomicBool,
    /// The memos that were read or made. Each goes to any remote that lacks it.
    memos: Mutex<Vec<Binding>>,
}

fn subject_of(memo: &BuildResult) -> Subject {
    Subject { title: "the record of a layer".into(), label: memo.label.clone() }
}

fn fetchers_error(failure: Failure) -> Error {
    match failure.cancelled {
        true => mlb_store::Error::Cancelled.into(),
        false => std::io::Error::other(failure.message).into(),
    }
}

impl<'a> Exporter<'a> {
    /// Gives `None` unless every layer has an output.
    pub(super) fn new(
        (plan, export): (&'a Plan, &'a Export),
        tiers: &'a CacheTiers,
        reporter: &'a Reporter,
        states: &'a [NodeState],
    ) -> Option<Self> {
        let bound = export.layers.iter().map(|id| states[*id].bound());
        let layers =
            bound.map(|it| Some((it?, it?.checkout.clone().into()))).collect::<Option<_>>()?;
        let (lacks_files, memos) = Default::default();
        Some(Self { plan, export, tiers, reporter, layers, lacks_files, memos })
    }

    /// Also gives the memos that the garbage collector should know to be in use.
    pub(super) fn run(self, fetcher: &Fetcher) -> (Attempt, Vec<Use>) {
        let write = |stack| Ok(fetcher.export(&stack, &self, &self.export.destination)?);
        let attempt = match self.stack(fetcher).and_then(write) {
            Err(failure) if self.lacks_files.into_inner() => Attempt::LacksFiles(failure),
            ended => Attempt::Ended(ended),
        };
        let (memos, tiers) = (self.memos.into_inner(), self.tiers);
        let results = |it: &Binding| it.result.clone();
        let unshared = memos.iter().filter(|it| it.status != Status::Remote).filter_map(results);
        let _ = mlb_store::in_parallel(
            PACKAGES_AT_ONCE,
            &Vec::from_iter(unshared),
            |(): &mut (), memo| {
                tiers.push(&subject_of(&memo.record), &Upload::ByProduct(memo.clone()));
                tiers.cancel.check()
            },
        );
        let uses = memos.iter().filter_map(|it| {
            Some(Use {
                label: results(it)?.record.label.clone(),
                key: it.key,
                failed: None,
                tree: Some(it.tree()),
            })
        });
        (attempt, uses.collect())
    }

    fn stack(&self, fetcher: &Fetcher) -> Result<Stack, Failure> {
        let Export { destination, target, layers: ids, settings } = self.export;
        let is_bare_tarball = ids.len() == 1 && matches!(destination, Destination::Tarball(_));
        let layer = |(id, (binding, _)): (&NodeId, &(&Binding, _))| {
            let node = &self.plan.nodes[*id];
            let summary = node.step().and_then(|step| step.instruction()?.summary());
            let of_image = || node.pinned()?.declared.origin(&binding.pin.as_ref()?.pin.identity);
            let is_environment = node.step().is_some_and(|step| step.installation().is_some());
            let place = if is_bare_tarball { layout::ROOT.into() } else { node.place.clone() };
            let kind =
                of_image().filter(|_| place == layout::ROOT).unwrap_or(match is_environment {
                    true => LayerKind::Environment,
                    false => LayerKind::Plain,
                });
            Layer {
                made_by: summary.unwrap_or(&node.definition).into(),
                place,
                tree: binding.tree(),
                kind,
            }
        };
        let layers = Vec::from_iter(ids.iter().zip(&self.layers).map(layer));
        let config_of =
            |id| ImageConfig::of(&self.layers[ids.iter().position(|it| *it == id)?].0.output.own);
        let mut owners = [*target].into_iter().chain(self.plan.image_under(*target));
        let mut config = owners.find_map(config_of).unwrap_or_default();
        let mut path = self.program_folders(&layers, fetcher)?;
        if !path.is_empty() {
            path.push(config.variable("PATH").unwrap_or(layout::SYSTEM_PATH).into());
            config.set_variable("PATH", &path.join(":"));
        }
        let part = self.plan.nodes[*target].step().and_then(|step| step.instruction());
        let created = part.and_then(|part| part.chain.arguments.epoch);
        let author = part.and_then(|part| part.chain.author()).map(Into::into);
        Ok(Stack { layers, config, created, author, settings: *settings })
    }

    /// The `bin` folders that lead `PATH`, the target's first. That their programs can start is checked too.
    fn program_folders(&self, layers: &[Layer], fetcher: &Fetcher) -> Result<Vec<String>, Failure> {
        let must_start = matches!(self.export.destination, Destination::Image(_))
            || self.plan.image_under(self.export.target).is_some();
        let outputs = self
            .layers
            .iter()
            .zip(layers)
            .map(|((it, _), layer)| format!("{} {:?}\n", it.output.id(), layer.place));
        let outputs = FileId::of(String::from_iter(outputs).as_bytes());
        let memo = Memo::new("programs", format!("{outputs} {must_start}"));
        if let Some(known) = self.recall(&memo)?.and_then(|it| Memo::value(&it)) {
            return Ok(known);
        }
        let trees = (0..layers.len())
            .map(|position| Ok((&*layers[position].place, self.listing(position)?)));
        let (trees, mut path) = (trees.collect::<Result<Vec<_>, Error>>()?, Vec::new());
        for (position, (place, tree)) in trees.iter().enumerate().rev() {
            if must_start {
                let title = &self.plan.nodes[self.export.layers[position]].title;
                let (output, files) =
                    (&self.layers[position].0.output, || Ok(self.checkout(position)?));
                check_host_tools((title, output), (tree, files), &trees)?;
            }
            let bin = format!("{place}/bin");
            if *place != layout::ROOT
                && tree.child("bin".as_ref()).is_some()
                && !path.contains(&bin)
            {
                path.push(bin);
            }
        }
        self.share(memo.keep(self.tiers.store, &path, &fetcher.no_files()?)?);
        Ok(path)
    }

    fn lack(&self, position: usize) -> Error {
        self.lacks_files.store(true, Ordering::Relaxed);
        let title = &self.plan.nodes[self.export.layers[position]].title;
        fetchers_error(Failure::new(format!("the content of `{title}` is not in the store")))
    }

    fn files(
        &self,
        subject: &Subject,
        binding: &Binding,
        base: Option<&Binding>,
    ) -> Result<Option<Checkout>, Error> {
        let content = self.tiers.fetch(subject, binding, base.map(Binding::tree), Reach::Here);
        Ok(if let Content::Here(binding) = content.map_err(fetchers_error)? {
            binding.checkout
        } else {
            None
        })
    }
}

impl Supply for Exporter<'_> {
    fn listing(&self, position: usize) -> Result<Arc<Tree>, Error> {
        let (binding, _) = self.layers[position];
        let key = binding.key.or(binding.pin.as_ref().map(|pin| pin.key));
        self.tiers
            .listing(InputRef { tree: binding.tree(), key })
            .ok_or_else(|| self.lack(position))
    }

    fn checkout(&self, position: usize) -> Result<Checkout, Error> {
        let (binding, known) = &self.layers[position];
        let mut known = known.lock();
        if known.is_none() {
            let (node, below) =
                (&self.plan.nodes[self.export.layers[position]], position.checked_sub(1));
            *known = self.files(&node.into(), binding, below.map(|it| self.layers[it].0))?;
        }
        known.clone().ok_or_else(|| self.lack(position))
    }

    fn recall(&self, memo: &Memo) -> Result<Option<BuildResult>, Error> {
        let binding = self.tiers.result_from_any(&memo.key().into()).map_err(fetchers_error)?;
        self.memos.lock().extend(binding.clone());
        Ok(binding.and_then(|it| Some(it.result?.record.clone())))
    }

    fn files_of(&self, memo: &BuildResult) -> Result<Option<Checkout>, Error> {
        self.files(&subject_of(memo), &Binding::new(memo.output.clone(), Status::Local), None)
    }

    fn share(&self, memo: Sealed<BuildResult>) {
        self.memos.lock().push(Binding::of_result(memo, Status::Built));
    }

    fn warn(&self, warning: String) {
        self.reporter.warn(warning);
    }
}
