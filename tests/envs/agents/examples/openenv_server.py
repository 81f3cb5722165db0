import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **more):
        self.secret, self.tries = seed, 0
        return Hint(text="Guess my number.")

    def step(self, action, **more):
        self.tries += 1
        if int(action.text) < self.secret:
            return Hint(text="higher")
        return Hint(text="", done=True, reward=2 / (1 + self.tries))

    @property
    def state(self):
        return State(step_count=self.tries)


app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=8)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
