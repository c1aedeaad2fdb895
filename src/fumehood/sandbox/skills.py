"""The skills that a sandbox can see. They are read and written inside, like any other file."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from fumehood.errors import FileError, MissingFileError, UsageError
from fumehood.isolation.backend import HOME
from fumehood.policy.units import Size
from fumehood.sandbox.bridge import Bound, on_loop
from fumehood.sandbox.files import AsyncFiles, reported
from fumehood.sandbox.process import encode
from fumehood.sandbox.session import Session
from fumehood.text import one_line, some
from fumehood.threads import offload

if TYPE_CHECKING:
    from fumehood.lookup.skills import Skill

_SHELVES = (".agents/skills", ".claude/skills")
_LARGEST = Size(256 << 10)  # the format advises under 500 lines
_MOST_SKILLS = 500  # in one place
_MOST_FILES = 200


class AsyncSkills(Bound):
    def __init__(self, session: Session, files: AsyncFiles) -> None:
        super().__init__()
        self._session = session
        self._files = files

    async def _folders(self) -> Sequence[str]:
        """The project comes last, so that it cannot put its own skill in the place of the owner's."""
        self._session.check()
        workspace, folders = self._session.workspace, []
        tops = dict.fromkeys(filter(None, (workspace.persistent, HOME, workspace.path)))
        for shelf in itertools.starmap("{}/{}".format, itertools.product(tops, _SHELVES)):
            with contextlib.suppress(FileError):
                entries = [each for each in await self._files.list(shelf) if each.kind in ("folder", "link")]
                if len(entries) > _MOST_SKILLS:
                    raise UsageError(f"{shelf} has over {_MOST_SKILLS} skills; remove some")
                folders += [f"{shelf}/{each.name}" for each in entries]
        return folders

    async def _survey(self, wanted: str = "") -> tuple[dict[str, Skill], dict[str, str]]:
        """The skills, of which only `wanted` keeps its instructions, and the problems."""
        from fumehood.lookup.skills import FILE, parse

        skills: dict[str, Skill] = {}
        problems: dict[str, str] = {}
        masker = self._session.masker
        for folder in await self._folders():
            path = f"{folder}/{FILE}"
            try:
                with reported(path):
                    chunks = [
                        each
                        async for each in self._files._chunks(path, _LARGEST, "move details to other files")
                    ]
                skill = await offload(parse, masker.data(b"".join(chunks)), masker.text(folder))
            except MissingFileError:
                continue
            except (FileError, UsageError) as error:
                problems[masker.text(path)] = masker.text(getattr(error, "strerror", None) or str(error))
            else:
                kept = skill.instructions if skill.name == wanted else ""
                skills.setdefault(
                    skill.name, skill._replace(description=masker.text(skill.description), instructions=kept)
                )
        return skills, problems

    @on_loop
    async def list(self) -> Sequence[Skill]:
        """Each one's name, description and folder."""
        return sorted((await self._survey())[0].values())

    @on_loop
    async def problems(self) -> dict[str, str]:
        """Each SKILL.md that is left out, and why."""
        return (await self._survey())[1]

    @on_loop
    async def load(self, name: str) -> Skill:
        """With its instructions, and the names of its other files."""
        skills, problems = await self._survey(name)
        if name not in skills:
            broken = (f"{path}: {why}" for path, why in problems.items() if path.split("/")[-2] == name)
            known = f"there are {some(sorted(skills), 20)}" if skills else "there are none"
            raise UsageError(one_line(next(broken, f"there is no skill {name!r}; {known}"), 2000))
        self._session.recorder.note("skill.load", name=name, folder=skills[name].folder)
        return skills[name]._replace(files=await self._others(skills[name].folder))

    async def _others(self, folder: str) -> tuple[str, ...]:
        from fumehood.lookup.skills import FILE

        found, below = [], [""]
        for prefix in itertools.islice(below, _MOST_FILES):
            with contextlib.suppress(FileError):
                for each in (await self._files.list(f"{folder}/{prefix}"))[:_MOST_FILES]:
                    if each.kind == "folder":
                        below.append(f"{prefix}{each.name}/")
                    elif prefix + each.name != FILE:
                        found.append(self._session.masker.text(prefix + each.name))
        return tuple(sorted(found[:_MOST_FILES]))

    def _own_folder(self, name: str) -> str:
        from fumehood.lookup.skills import check_name

        self._session.check()
        check_name(name)
        if not (top := self._session.workspace.persistent):
            raise UsageError(
                "saved skills live in a named workspace, and this sandbox has none; "
                "start it with --named-workspace NAME"
            )
        return f"{top}/{_SHELVES[0]}/{name}"

    @on_loop
    async def save(
        self, name: str, description: str, instructions: str, files: Mapping[str, str | bytes] = {}
    ) -> Skill:
        """Keep a skill in the named workspace. One of that name is replaced, and its other files stay."""
        from fumehood.lookup.skills import FILE, compose, parse

        folder, text = (
            self._own_folder(name),
            compose(name, description, instructions).encode(errors="replace"),
        )
        if len(text) > _LARGEST:
            raise UsageError(f"the instructions are over {_LARGEST}; move details to other files")
        for path in map(PurePosixPath, files):
            if path.is_absolute() or ".." in path.parts or str(path) in (".", FILE):
                raise UsageError(
                    f"{one_line(str(path))} is no place for a skill's file; use one such as scripts/run.sh"
                )
        # SKILL.md comes last, so a skill is never listed before it is whole.
        for file, data in ({path: encode(data) for path, data in files.items()} | {FILE: text}).items():
            await self._files.write(f"{folder}/{file}", data, mode=0o755 if data[:2] == b"#!" else None)
        self._session.recorder.note("skill.save", name=name, folder=folder)
        return parse(text, folder)._replace(files=await self._others(folder))

    @on_loop
    async def remove(self, name: str) -> None:
        """A saved skill, with its files."""
        await self._files.remove(self._own_folder(name))
