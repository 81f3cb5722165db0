"""DeepSpeed's launcher for several nodes, which here also forwards the variables of Gloo, as vLLM uses it."""

from deepspeed.launcher import runner

if __name__ == "__main__":
    runner.EXPORT_ENVS.append("GLOO")
    runner.main()
