//! Sorts a recipe's sources and steps by their dependencies, and finds unknown names and cycles.

use std::vec;

use super::value::Text;
use super::{Definition, Recipe, Spec};
use crate::error::Result;

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    New,
    Open,
    Done,
}

/// Reads the definitions that `roots` lead to, and lists each after all that it uses. It does not
/// recurse, so a chain of any length is fine.
pub(crate) fn dependencies_first<T>(
    recipe: &Recipe,
    roots: &[usize],
    mut read: impl FnMut(&Definition) -> Result<(Spec, T)>,
) -> Result<Vec<(usize, Spec, T)>> {
    let mut marks = vec![Mark::New; recipe.definitions.len()];
    let mut order = Vec::new();
    let mut stack: Vec<((usize, Spec, T), vec::IntoIter<Text>)> = Vec::new();
    let mut roots = roots.iter();
    loop {
        let next = match stack.last_mut().map(|(_, references)| references.next()) {
            None => match roots.next() {
                Some(root) => *root,
                None => return Ok(order),
            },
            Some(None) => {
                if let Some((done, _)) = stack.pop() {
                    marks[done.0] = Mark::Done;
                    order.push(done);
                }
                continue;
            }
            Some(Some(name)) => {
                let position = recipe.position_of(&name)?;
                if marks[position] == Mark::Open {
                    let open = stack.iter().map(|((open, ..), _)| *open);
                    let cycle = open.skip_while(|open| *open != position).chain([position]);
                    let names: Vec<_> =
                        cycle.map(|open| &*recipe.definitions[open].name.text).collect();
                    return Err(name.diagnostic(
                        format!("these form a cycle: {}", names.join(" -> ")),
                        "remove one of these links",
                    ));
                }
                position
            }
        };
        if marks[next] == Mark::New {
            marks[next] = Mark::Open;
            let (spec, extra) = read(&recipe.definitions[next])?;
            let references = recipe.references(&recipe.definitions[next], &spec).into_iter();
            stack.push(((next, spec, extra), references));
        }
    }
}
