#!/bin/bash
# sbatch examples/cluster.slurm, from a folder that every node mounts.
# One task for each GPU. A job that is pre-empted carries on from its checkpoint.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=2-00:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

srun python examples/cluster.py 1048576 100000000
